/** Copies, converts and rounds numbers as NumPy does. JavaScript's 64-bit integers do not mix with its other numbers. */

/** @import { NdArray } from "../arrays.js" */
/** @import { Values } from "./types.js" */

/** @param {Values} values @returns {values is Extract<Values, BigInt64Array | BigUint64Array>} */
function holdsBigInts(values) {
  return values instanceof BigInt64Array || values instanceof BigUint64Array;
}

/** Write `values` into `target` from `offset` on, in the type of `target`, which must be able to hold them.
 * @param {Values} target @param {Values | number[]} values */
export function copyInto(target, values, offset = 0) {
  const areBigInts = !Array.isArray(values) && holdsBigInts(values);
  if (holdsBigInts(target) === areBigInts) {
    /** @type {{set(values: unknown, offset: number): void}} */ (target).set(values, offset);
  } else if (holdsBigInts(target)) {
    for (let at = 0; at < values.length; at++) target[offset + at] = BigInt(values[at]);
  } else {
    for (let at = 0; at < values.length; at++) target[offset + at] = Number(values[at]);
  }
}

/** Set every element of `target` to `value`. @param {Values} target @param {number} value */
export function fill(target, value) {
  if (holdsBigInts(target)) target.fill(BigInt(value));
  else target.fill(value);
}

/** Return the values of one row of a batch, without a copy. @param {NdArray} array @param {number} row */
export function rowOf({ data, shape }, row) {
  const width = data.length / shape[0];
  return data.subarray(row * width, (row + 1) * width);
}

/** Return the numbers from `start` up to, but without, `end`. @param {number} start @param {number} end */
export function range(start, end) {
  return Array.from({ length: end - start }, (_, at) => start + at);
}

/** Round to the nearest whole number, and a half to the even one. @param {number} value */
export function roundToEven(value) {
  const rounded = Math.round(value);
  return rounded - value === 0.5 && rounded % 2 ? rounded - 1 : rounded;
}

/**
 * Return an array's values in row order, after its axes are put into the given `order`, as by NumPy's `transpose`.
 * @template {Values} T
 * @param {T} values @param {readonly number[]} shape @param {readonly number[]} order @returns {T}
 */
export function transposed(values, shape, order) {
  if (order.every((axis, at) => axis === at)) return values;
  const lengths = order.map((axis) => shape[axis]);
  const strides = order.map((axis) => shape.slice(axis + 1).reduce((stride, length) => stride * length, 1));
  const result = /** @type {T} */ (values.slice());
  const place = lengths.map(() => 0);
  for (let to = 0, from = 0; to < result.length; to++) {
    result[to] = values[from];
    // Step along the last axis, and carry into those before it.
    for (let axis = lengths.length - 1; axis >= 0; axis--) {
      from += strides[axis];
      if (++place[axis] < lengths[axis]) break;
      from -= strides[axis] * lengths[axis];
      place[axis] = 0;
    }
  }
  return result;
}
