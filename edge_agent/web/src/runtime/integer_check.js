/**
 * Checks that this device multiplies 8-bit integers exactly, before it uses an int8 bundle.
 *
 * The known-answer test cannot show that. It must allow for rounding, and a kernel that overflows now and then stays
 * within that allowance. So the manifest has a tiny graph with just the bundle's integer product, whose result is exact.
 */

import { GraphError } from "./errors.js";
import { MersenneTwister } from "./mersenne_twister.js";

const ZERO_POINT = 128; // is added to activations, as the fast kernels take those unsigned
// Runtimes have special kernels for one row and for odd sizes.
const ROW_COUNTS = [1, 19];
const [INNER, COLUMNS] = [67, 35];

/** Return random factors, with the largest integers in the first row and columns. @param {number} rows */
function factors(rows) {
  const generator = new MersenneTwister(rows);
  const below = (/** @type {number} */ limit) => Math.floor(generator.uniform() * limit);
  const activations = Uint8Array.from({ length: rows * INNER }, (_, at) => (at < INNER / 2 ? 255 : below(256)));
  const weights = Int8Array.from({ length: INNER * COLUMNS }, (_, at) => [127, -127][at % COLUMNS] ?? below(255) - 127);
  return { activations, weights };
}

/** @param {Uint8Array} activations @param {Int8Array} weights @param {number} row @param {number} column */
function exactProduct(activations, weights, row, column) {
  let sum = 0;
  for (let at = 0; at < INNER; at++)
    sum += (activations[row * INNER + at] - ZERO_POINT) * weights[at * COLUMNS + column];
  return sum;
}

/** Return what is wrong with the graph's products, or null. @param {Pick<import("./graph.js").Graph, "run">} graph */
export async function findIntegerFault(graph) {
  try {
    for (const rows of ROW_COUNTS) {
      const { activations, weights } = factors(rows);
      const { output } = await graph.run({
        d0: { dtype: "uint8", shape: [rows, INNER], data: activations },
        d1: { dtype: "int8", shape: [INNER, COLUMNS], data: weights },
      });
      for (let at = 0; at < rows * COLUMNS; at++) {
        const exact = exactProduct(activations, weights, Math.floor(at / COLUMNS), at % COLUMNS);
        if (output.data[at] !== exact) return "multiplies 8-bit integers wrongly";
      }
    }
  } catch (error) {
    if (!(error instanceof GraphError)) throw error;
    return "cannot multiply 8-bit integers";
  }
  return null;
}
