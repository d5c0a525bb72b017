/** A model's tensors as arrays and as bytes. Every browser's typed arrays are little-endian, as the protocol is. */

import { sizeOf } from "../arrays.js";
import { bytesOf, splitTensors } from "../manifest.js";

/**
 * @import {Dtype, NdArray} from "../arrays.js"
 * @import {Content} from "./types.js"
 * @typedef {{dtype: Dtype, shape: readonly number[]}} TensorType
 * @typedef {{parameters: readonly TensorType[], buffers: readonly TensorType[]}} Layout That of weights or a delta.
 */

/** @param {readonly number[]} values */
export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

/** @param {readonly TensorType[]} tensors */
export function totalBytes(tensors) {
  return sum(tensors.map(bytesOf));
}

/** Return a view of an array's bytes. @param {NdArray} array */
export function byteView({ data }) {
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
}

/** Return the values of an array that is known to be of a floating-point type. @param {NdArray} array */
export function floatsOf(array) {
  return /** @type {Float32Array} */ (array.data);
}

/** @param {Content} content */
export async function readContent(content) {
  return content instanceof Uint8Array ? content : new Uint8Array(await content.arrayBuffer());
}

/** Return copies of the tensors that lie end to end in `bytes`. @param {readonly TensorType[]} tensors @param {Uint8Array} bytes @returns {NdArray[]} */
export function unpack(tensors, bytes) {
  return splitTensors(tensors, bytes).map((array) => ({ ...array, data: array.data.slice() }));
}

/** Return the arrays' bytes end to end, as in a file of weights. @param {readonly NdArray[]} arrays */
export function pack(arrays) {
  const bytes = new Uint8Array(totalBytes(arrays));
  let start = 0;
  for (const array of arrays) {
    bytes.set(byteView(array), start);
    start += array.data.byteLength;
  }
  return bytes;
}

/** Subtract `other` from `array`, which has the same type, in place. @param {NdArray} array @param {NdArray} other */
export function subtract(array, other) {
  // The same expression serves for BigInt values.
  const values = floatsOf(array);
  const others = floatsOf(other);
  for (let at = 0; at < values.length; at++) values[at] -= others[at];
}

/** Return whether every floating-point value's magnitude is below `limit`, which NaN's is not. @param {readonly NdArray[]} arrays */
export function areBelow(arrays, limit = Number.POSITIVE_INFINITY) {
  for (const array of arrays.filter(({ dtype }) => dtype.startsWith("float"))) {
    const values = floatsOf(array);
    for (let at = 0; at < values.length; at++) {
      if (!(Math.abs(values[at]) < limit)) return false;
    }
  }
  return true;
}

/** Return the joint L2 norm of floating-point arrays, summed in double precision. @param {readonly NdArray[]} arrays */
export function normOf(arrays) {
  let squares = 0;
  for (const values of arrays.map(floatsOf)) {
    for (let at = 0; at < values.length; at++) squares += values[at] * values[at];
  }
  return Math.sqrt(squares);
}

/** Multiply floating-point arrays in place. @param {readonly NdArray[]} arrays @param {number} factor */
export function scale(arrays, factor) {
  for (const values of arrays.map(floatsOf)) {
    for (let at = 0; at < values.length; at++) values[at] *= factor;
  }
}

/** Return a view of the rows from `start` to `end`. @param {NdArray} array @param {number} start @param {number} end @returns {NdArray} */
export function rowsOf(array, start, end) {
  const rowShape = array.shape.slice(1);
  const width = sizeOf(rowShape);
  return {
    dtype: array.dtype,
    shape: [end - start, ...rowShape],
    data: array.data.subarray(start * width, end * width),
  };
}
