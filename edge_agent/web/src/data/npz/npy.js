/** Reads one array in NumPy's `.npy` format: a header that is a Python dict, and then the bare values. */

import { sizeOf } from "../../arrays.js";
import { fromFloat16 } from "../../float16.js";
import { textOf } from "../bytes.js";
import { range, transposed } from "../numbers.js";
import { FormatError } from "./zip.js";

/** @import { Values } from "../types.js" */
/** @typedef {{offset: number, shape: number[], isFortran: boolean, order: string, code: string}} Header
 * `code` is a kind and a size in bytes, such as "f4", or "V" for records. `order` is ">" for big-endian values. */

export const MAGIC = "\x93NUMPY";
/** The most bytes that may precede the values. NumPy itself refuses longer headers. */
export const MAX_HEADER_BYTES = 12 + 10_000;

/** @type {Record<string, new (buffer: ArrayBuffer) => Values>} */
const VIEWS = {
  b1: Uint8Array,
  u1: Uint8Array,
  u2: Uint16Array,
  u4: Uint32Array,
  u8: BigUint64Array,
  i1: Int8Array,
  i2: Int16Array,
  i4: Int32Array,
  i8: BigInt64Array,
  f2: Uint16Array, // few browsers have an array of half floats
  f4: Float32Array,
  f8: Float64Array,
};

/** Return the header at the start of these bytes, or throw `FormatError`. @param {Uint8Array} bytes @returns {Header} */
export function parseHeader(bytes) {
  const start = textOf(bytes.subarray(0, MAX_HEADER_BYTES));
  if (!start.startsWith(MAGIC)) throw new FormatError("one of its .npy files is no array");
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const offset = view.getUint8(6) === 1 ? 10 + view.getUint16(8, true) : 12 + view.getUint32(8, true);
  const text = offset > start.length ? "" : start.slice(0, offset).replaceAll('"', "'");
  const type = /'descr'\s*:\s*(?:\[|'([<>|=]?)([^']+)')/.exec(text);
  const isFortran = /'fortran_order'\s*:\s*(True|False)/.exec(text);
  const shape = /'shape'\s*:\s*\(\s*((?:\d{1,15}L?\s*,\s*)*(?:\d{1,15}L?\s*)?)\)/.exec(text); // Python 2 wrote 3L
  if (!type || !isFortran || !shape) throw new FormatError("the description of an array is damaged");
  return {
    offset,
    shape: (shape[1].match(/\d+/g) ?? []).map(Number),
    isFortran: isFortran[1] === "True",
    order: type[1] ?? "|",
    code: type[2] ?? "V",
  };
}

/** Return how to mend an array whose type no model takes, or null if it holds plain numbers. @param {Header} header */
export function objectionTo({ code }) {
  if (Object.hasOwn(VIEWS, code)) return null;
  if (code.startsWith("O")) {
    return "It has pickled Python objects, as rows of unequal length or mixed types give. Save it with one numeric type";
  }
  // The layout of a long double depends on the processor that wrote it, which the file does not name.
  if (code.startsWith("f")) return "It has long doubles. Save it as float32 or float64";
  return "It has text, dates, records or complex numbers. Encode them as numbers, and classes as 0, 1, 2 and so on";
}

/** Return the size of an array of plain numbers in its file. @param {Header} header */
export function storedBytes({ shape, code }) {
  return sizeOf(shape) * Number(code.slice(1));
}

/** Return the memory that such an array takes once it is read. @param {Header} header */
export function memoryBytes(header) {
  return storedBytes(header) * (header.code === "f2" ? 2 : 1);
}

/** @param {Values} halves */
function widened(halves) {
  const table = Float32Array.from(range(0, 2 ** 16), fromFloat16);
  const floats = new Float32Array(halves.length);
  for (let at = 0; at < halves.length; at++) floats[at] = table[Number(halves[at])];
  return floats;
}

/** Reverse the bytes of each value, in place. @param {Uint8Array} bytes @param {number} valueBytes */
function swapBytes(bytes, valueBytes) {
  for (let start = 0; start < bytes.length; start += valueBytes) {
    for (let low = start, high = start + valueBytes - 1; low < high; low++, high--) {
      const byte = bytes[low];
      bytes[low] = bytes[high];
      bytes[high] = byte;
    }
  }
}

/** Return an array's values in row order, given the `bytes` after its header, which may be overwritten.
 * @param {Uint8Array<ArrayBuffer>} bytes @param {Header} header @returns {Values} */
export function valuesOf(bytes, { shape, isFortran, order, code }) {
  if (order === ">") swapBytes(bytes, Number(code.slice(1)));
  let values = new VIEWS[code](bytes.buffer);
  // In Fortran order, the values are those of the array with its axes reversed.
  if (isFortran) values = transposed(values, [...shape].reverse(), range(0, shape.length).reverse());
  return code === "f2" ? widened(values) : values;
}
