/** Combines the values that one part of a loss has in each batch into its value for all the rows. */

import { sizeOf, zeros } from "../arrays.js";
import { byteView, floatsOf, sum } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Part} from "../manifest.js"
 */

/** @type {Record<Exclude<Part["combine"], "rows">, (total: number, value: number) => number>} */
const RULES = {
  sum: (total, value) => total + value,
  size: (total, value) => total + value,
  max: Math.max,
  min: Math.min,
  fixed: (total) => total,
};

export class PartTotal {
  #part;
  /** Each batch's value of a part that has one for each row. @type {NdArray[]} */ #pieces = [];
  /** The total of any other part, in double precision. @type {number[] | null} */ #values = null;
  /** @type {number[]} */ #shape = [];

  /** @param {Part} part */
  constructor(part) {
    this.#part = part;
  }

  /** @param {NdArray} array One batch's value. */
  add(array) {
    const { combine } = this.#part;
    if (combine === "rows") {
      this.#pieces.push(array);
      return;
    }
    const values = Array.from(floatsOf(array), Number);
    this.#values = this.#values?.map((total, at) => RULES[combine](total, values[at])) ?? values;
    this.#shape = array.shape;
  }

  /** Return the total of a part that is a single number. */
  asNumber() {
    return this.#values?.[0] ?? Number.NaN;
  }

  /** Return the total as the `finish` graph takes it. @returns {NdArray} */
  asInput() {
    const { combine, dtype, axis } = this.#part;
    if (combine === "rows") return joined(this.#pieces, axis ?? 0);
    if (combine === "size") return zeros("float32", [this.asNumber(), 0]); // the graph reads a size from a shape
    const array = zeros(dtype, this.#shape);
    const values = this.#values ?? [];
    if (array.data instanceof BigInt64Array) array.data.set(values.map((value) => BigInt(value)));
    else array.data.set(dtype === "bool" ? values.map((value) => (value ? 1 : 0)) : values);
    return array;
  }
}

/** Concatenate arrays along an axis. @param {NdArray[]} pieces @param {number} axis */
function joined(pieces, axis) {
  const shape = pieces[0].shape.with(axis, sum(pieces.map((piece) => piece.shape[axis])));
  const whole = zeros(pieces[0].dtype, shape);
  const target = byteView(whole);
  const runs = sizeOf(shape.slice(0, axis)); // each piece consists of this many contiguous runs
  let start = 0;
  for (let run = 0; run < runs; run++) {
    for (const bytes of pieces.map(byteView)) {
      const width = bytes.length / runs;
      target.set(bytes.subarray(run * width, (run + 1) * width), start);
      start += width;
    }
  }
  return whole;
}
