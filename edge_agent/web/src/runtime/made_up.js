/** The made-up weights and batches of the known-answer case. They equal the Python agent's, bit for bit. */

import { sizeOf, zeros } from "../arrays.js";
import { columnsOf, maxLength, noiseSize, shapeAt, weightsOf } from "../manifest.js";
import { MersenneTwister } from "./mersenne_twister.js";

/**
 * @typedef {import("../arrays.js").NdArray} NdArray
 * @typedef {import("../manifest.js").Manifest} Manifest
 */

/** Made-up values repeat after this many. It is a prime, so that the repeats do not line up with a tensor's rows. */
export const PERIOD = 4099;
const LENGTH = 8; // of made-up sequences, if the model leaves that free
const TENSOR_SEED_STEP = 7919;

/** Return one period of repeatable values from 0 to 1, or only its first `size`. @param {number} seed */
export function pattern(seed, size = PERIOD) {
  const generator = new MersenneTwister(seed);
  return Float32Array.from({ length: Math.min(size, PERIOD) }, () => generator.uniform());
}

/**
 * Return an array that is filled with a pattern, whose values first go through `map`. Integers are rounded towards 0.
 * @param {import("../arrays.js").Dtype} dtype @param {number[]} shape @param {number} seed
 * @param {(value: number) => number} map
 */
function patterned(dtype, shape, seed, map = (value) => value) {
  const array = zeros(dtype, shape);
  const { data } = array;
  for (const [at, value] of pattern(seed, sizeOf(shape)).entries()) {
    data[at] = dtype === "int64" ? BigInt(Math.trunc(map(value))) : map(value);
  }
  for (let done = PERIOD; done < data.length; done *= 2) data.copyWithin(done, 0, done);
  return array;
}

/**
 * Return the function that turns a value from 0 to 1 into one of a column. If it holds indices, they are below `limit`.
 * @param {import("../arrays.js").Dtype} dtype @param {number | null} limit @param {boolean} isCautious
 * @returns {(value: number) => number}
 */
function valuesOf(dtype, limit, isCautious) {
  if (dtype.startsWith("float")) return (value) => value;
  if (limit && dtype === "bool") return (value) => (value ? 1 : 0);
  if (limit) return (value) => value * (isCautious ? Math.min(limit, 2) : limit);
  if (dtype === "uint8") return (value) => value * 256;
  // Other arrays are masks or lengths, and must leave something to learn from.
  return () => (dtype !== "bool" || isCautious ? 1 : 0);
}

/**
 * Return one training step's inputs, its target, and its random inputs. An odd `seed` gives cautious data, with small
 * indices and masks that are all true. Sequences get the length nearest to `wantedLength` that the model takes.
 * @param {Manifest} manifest @param {number} rows @param {number} seed @returns {NdArray[]}
 */
export function madeUpBatch(manifest, rows, seed, wantedLength = LENGTH) {
  const length = Math.max(Math.min(wantedLength, maxLength(manifest) ?? 1), manifest.min_length);
  const limits = [...manifest.inputs.map((column) => column.limit), manifest.labels?.classes ?? null];
  const columns = columnsOf(manifest).map((column, at) => {
    const map = valuesOf(column.dtype, limits[at], seed % 2 === 1);
    return patterned(column.dtype, [rows, ...shapeAt(column, length)], seed * 1000 + at, map);
  });
  const noise = manifest.train_noise.map((each, at) =>
    patterned("float32", [noiseSize(each, rows, length)], seed * 1000 + 100 + at),
  );
  return [...columns, ...noise];
}

/**
 * Return repeatable values for each tensor of the weights, spread over its range.
 * @param {Manifest} manifest @param {import("../manifest.js").KnownAnswer} known
 */
export function madeUpWeights(manifest, { seed, ranges }) {
  const { fround } = Math;
  return weightsOf(manifest).map(({ dtype, shape }, index) => {
    const [low, high] = ranges[index];
    const spread = (/** @type {number} */ value) => fround(fround(value * fround(high - low)) + fround(low));
    return patterned(dtype, shape, seed + TENSOR_SEED_STEP * index, spread);
  });
}
