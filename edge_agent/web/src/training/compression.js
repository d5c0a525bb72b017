/**
 * Encodes weights and deltas for transfer: as they are, or as float16 or int8 with one scale for each block.
 *
 * A compressed tensor is one float32 scale for each block of `BLOCK` values, followed by all its values, each divided
 * by its block's scale. Only parameters are compressed; buffers must stay exact.
 */

import { sizeOf, zeros } from "../arrays.js";
import { roundToEven } from "../data/numbers.js";
import { fromFloat16, toFloat16 } from "../float16.js";
import { byteView, floatsOf, subtract, sum, totalBytes, unpack } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Compression, Encoding} from "../protocol/types.js"
 * @import {Layout, TensorType} from "./tensors.js"
 */

const BLOCK = 256;
const SCALE_BYTES = 4;
const VALUE_BYTES = { fp16: 2, int8: 1 };
const FULL_SCALE = { fp16: 1, int8: 127 }; // what the largest magnitude in a block is encoded as
const SMALLEST_DIVISOR = 2 ** -126; // a block of zeros has a scale of 0

/** Return whether a device carries rounding errors over to its next session. @param {Compression} compression */
export function keepsResidual(compression) {
  return compression.error_feedback && compression.upload === "int8";
}

/** Return each tensor with its encoding and its place in the bytes. @param {Layout} layout @param {Encoding} encoding */
function placesOf(layout, encoding) {
  let end = 0;
  /** @param {TensorType} tensor @param {Encoding} encoding */
  const place = (tensor, encoding) => {
    const start = end;
    const size = sizeOf(tensor.shape);
    end += encoding === "none" ? totalBytes([tensor]) : scalesBytes(size) + VALUE_BYTES[encoding] * size;
    return { tensor, encoding, start, end };
  };
  const parameters = layout.parameters.map((tensor) => place(tensor, encoding));
  return [...parameters, ...layout.buffers.map((tensor) => place(tensor, "none"))];
}

/** @param {number} size */
function scalesBytes(size) {
  return SCALE_BYTES * Math.ceil(size / BLOCK);
}

/** Return the size of the weights, or of a delta, in this encoding. @param {Layout} layout @param {Encoding} encoding */
export function encodedBytes(layout, encoding) {
  return sum(placesOf(layout, encoding).map(({ start, end }) => end - start));
}

/** @param {Layout} layout @param {Encoding} encoding @param {readonly NdArray[]} arrays */
export function encode(layout, encoding, arrays) {
  const bytes = new Uint8Array(encodedBytes(layout, encoding));
  placesOf(layout, encoding).forEach((place, index) => {
    if (place.encoding === "none") bytes.set(byteView(arrays[index]), place.start);
    else compress(floatsOf(arrays[index]), place.encoding, new DataView(bytes.buffer, place.start));
  });
  return bytes;
}

/** Yield the tensors one at a time, each a new array. @param {Layout} layout @param {Encoding} encoding @param {Uint8Array} bytes */
export function* decode(layout, encoding, bytes) {
  if (bytes.length !== encodedBytes(layout, encoding)) throw new RangeError("the bytes do not fit the manifest");
  for (const place of placesOf(layout, encoding)) {
    if (place.encoding === "none") {
      yield* unpack([place.tensor], bytes.subarray(place.start, place.end));
      continue;
    }
    const array = zeros(place.tensor.dtype, place.tensor.shape);
    decompress(new DataView(bytes.buffer, bytes.byteOffset + place.start), place.encoding, floatsOf(array));
    yield array;
  }
}

/**
 * Encode a delta with error feedback: what rounding lost from the last delta, the `residual`, is added to it first.
 * The `arrays` become the new residual.
 *
 * @param {Layout} layout @param {Encoding} encoding @param {NdArray[]} arrays @param {readonly NdArray[] | null} residual
 */
export function encodeWithFeedback(layout, encoding, arrays, residual) {
  residual?.slice(0, layout.parameters.length).forEach((lost, index) => {
    const values = floatsOf(arrays[index]);
    const carried = floatsOf(lost);
    for (let at = 0; at < values.length; at++) values[at] += carried[at];
  });
  const bytes = encode(layout, encoding, arrays);
  let index = 0;
  for (const sent of decode(layout, encoding, bytes)) subtract(arrays[index++], sent);
  return bytes;
}

/** @param {Float32Array} values @param {"fp16" | "int8"} encoding @param {DataView} view */
function compress(values, encoding, view) {
  const first = scalesBytes(values.length);
  for (let start = 0; start < values.length; start += BLOCK) {
    const end = Math.min(start + BLOCK, values.length);
    let largest = 0;
    for (let at = start; at < end; at++) largest = Math.max(largest, Math.abs(values[at]));
    const scale = Math.fround(Math.fround(largest) / FULL_SCALE[encoding]);
    const divisor = Math.max(scale, SMALLEST_DIVISOR);
    view.setFloat32(scalesBytes(start), scale, true);
    for (let at = start; at < end; at++) {
      const value = Math.fround(Math.fround(values[at]) / divisor);
      if (encoding === "int8") view.setInt8(first + at, roundToEven(value));
      else view.setUint16(first + 2 * at, toFloat16(value), true);
    }
  }
}

/** @param {DataView} view @param {"fp16" | "int8"} encoding @param {Float32Array} values */
function decompress(view, encoding, values) {
  const first = scalesBytes(values.length);
  for (let start = 0; start < values.length; start += BLOCK) {
    const end = Math.min(start + BLOCK, values.length);
    const scale = view.getFloat32(scalesBytes(start), true);
    for (let at = start; at < end; at++) {
      const value = encoding === "int8" ? view.getInt8(first + at) : fromFloat16(view.getUint16(first + 2 * at, true));
      values[at] = Math.fround(value * scale);
    }
  }
}
