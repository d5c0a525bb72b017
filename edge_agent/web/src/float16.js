/** Converts between numbers and the bits of IEEE half precision. `Float16Array` is too new for many phones. */

import { roundToEven } from "./data/numbers.js";

const SIGN = 0x8000;
const INFINITY = 0x7c00;
const NOT_A_NUMBER = 0x7e00;
const SMALLEST = 2 ** -24;
const SMALLEST_NORMAL = 2 ** -14;
const OVERFLOW = 65520; // rounds to infinity
const UNITS = Float64Array.from({ length: 31 }, (_, exponent) => SMALLEST * 2 ** Math.max(exponent - 1, 0));
const single = new Float32Array(1);
const singleBits = new Uint32Array(single.buffer);

/** Return the bits of the float16 that is nearest to a float32. @param {number} value */
export function toFloat16(value) {
  if (Number.isNaN(value)) return NOT_A_NUMBER;
  single[0] = value;
  const sign = (singleBits[0] >>> 16) & SIGN;
  const magnitude = Math.abs(single[0]);
  if (magnitude >= OVERFLOW) return sign | INFINITY;
  if (magnitude < SMALLEST_NORMAL) return sign | roundToEven(magnitude / SMALLEST);
  // Change the exponent's bias from 127 to 15, and round 13 bits away. A carry rightly goes into the exponent.
  const bits = (singleBits[0] & 0x7fffffff) - ((127 - 15) << 23);
  return sign | ((bits + 0xfff + ((bits >>> 13) & 1)) >>> 13);
}

/** @param {number} bits */
export function fromFloat16(bits) {
  const sign = bits & SIGN ? -1 : 1;
  const exponent = (bits & INFINITY) >>> 10;
  const fraction = bits & 0x3ff;
  if (exponent === 31) return fraction ? Number.NaN : sign * Number.POSITIVE_INFINITY;
  return sign * (exponent ? 0x400 + fraction : fraction) * UNITS[exponent];
}
