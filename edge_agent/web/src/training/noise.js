/** Draws a graph's random inputs, such as for dropout. The graphs hold no generator. */

import { noiseSize } from "../manifest.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Noise} from "../manifest.js"
 * @import {Pcg64} from "./pcg64.js"
 * @import {Random} from "./random.js"
 */

/**
 * One random input. A large one is computed only when a slice is taken, as a whole batch's dropout masks can need more
 * memory than all the rest of a micro-batch.
 *
 * @typedef {{length: number, slice(start: number, end: number): Float32Array<ArrayBuffer>}} NoiseValues
 */

const MANY_VALUES = 2 ** 16;
const VALUES_PER_OUTPUT = 4; // where there are many, each takes 16 of an output's 64 bits

/** Return whether so many values are computed only on demand. @param {Noise} noise @param {number} count */
export function isDeferred(noise, count) {
  return noise.kind === "uniform" && count >= MANY_VALUES;
}

/**
 * Draw the random inputs of a batch of `rows` rows that are padded to `length`.
 *
 * @param {readonly Noise[]} inputs @param {number} rows @param {number} length @param {Random} random
 * @returns {NoiseValues[]}
 */
export function drawNoise(inputs, rows, length, random) {
  return inputs.map((noise) => {
    const count = noiseSize(noise, rows, length);
    if (isDeferred(noise, count)) {
      const bits = random.bits;
      random.bits = bits.ahead(Math.ceil(count / VALUES_PER_OUTPUT));
      return { length: count, slice: (start, end) => manyUniform(bits, start, end) };
    }
    const values = new Float32Array(count);
    for (let at = 0; at < count; at++) values[at] = noise.kind === "normal" ? random.normal32() : random.uniform32();
    return values;
  });
}

/** Return all the values as a graph's input. @param {NoiseValues} values @returns {NdArray} */
export function wholeNoise(values) {
  return { dtype: "float32", shape: [values.length], data: values.slice(0, values.length) };
}

/** Return the 16-bit uniform values from `start` to `end`. @param {Pcg64} origin @param {number} start @param {number} end */
function manyUniform(origin, start, end) {
  const skipped = start % VALUES_PER_OUTPUT;
  const bits = origin.ahead((start - skipped) / VALUES_PER_OUTPUT);
  const values = new Float32Array(Math.ceil((skipped + end - start) / VALUES_PER_OUTPUT) * VALUES_PER_OUTPUT);
  for (let at = 0; at < values.length; at += VALUES_PER_OUTPUT) {
    bits.next();
    // Each is the middle of its interval, so never 0.
    values[at] = ((bits.low & 0xffff) + 0.5) / 65536;
    values[at + 1] = ((bits.low >>> 16) + 0.5) / 65536;
    values[at + 2] = ((bits.high & 0xffff) + 0.5) / 65536;
    values[at + 3] = ((bits.high >>> 16) + 0.5) / 65536;
  }
  return values.subarray(skipped, skipped + end - start);
}
