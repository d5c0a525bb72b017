/** Checks the form of what an app gives as its examples, and opens their arrays. */

import { sizeOf } from "../arrays.js";
import { hashInBlocks } from "./bytes.js";
import { DataError, shortened } from "./errors.js";
import { openNpz } from "./npz/reading.js";

/** @import { NdArray } from "../arrays.js" */
/** @import { Examples, SourceArray } from "./types.js" */
/** @typedef {Extract<Examples, {photos: Blob[]}>} PhotoExamples */

/** @param {string} cause */
function malformed(cause) {
  const forms = "{arrays: {NAME: {dtype, shape, data}}}, {npz: Blob} or {photos: Blob[], labels: []}";
  return new DataError(`The examples are not in a form that an agent takes: ${cause}. Give ${forms}.`);
}

/**
 * Return examples in new arrays and objects, around the same files and typed arrays. Frameworks such as Vue and Svelte
 * keep a page's state behind proxies, which cannot be posted to a worker.
 * @template T @param {T} value @returns {T}
 */
export function withoutProxies(value) {
  if (typeof value !== "object" || !value || value instanceof Blob || ArrayBuffer.isView(value)) return value;
  const copy =
    Symbol.iterator in value
      ? Array.from(/** @type {Iterable<unknown>} */ (value), withoutProxies)
      : Object.fromEntries(Object.entries(value).map(([name, item]) => [name, withoutProxies(item)]));
  return /** @type {T} */ (copy);
}

/** Return whether these are photos. Throw `DataError` if they are none of the forms of `Examples`.
 * @param {Examples} examples @returns {examples is PhotoExamples} */
export function arePhotos(examples) {
  const { arrays, npz, photos } = Object(examples);
  if ([arrays, npz, photos].filter(Boolean).length !== 1) throw malformed("they need just one of its three keys");
  if (npz && !(npz instanceof Blob)) throw malformed("npz is no Blob or File");
  if (photos && !(Array.isArray(photos) && photos.every((photo) => photo instanceof Blob))) {
    throw malformed("photos is no array of Blobs or Files");
  }
  return Boolean(photos);
}

/** Return an app's array. Its type is that of its `data`, which may be any typed array.
 * @param {string} name @param {NdArray} array @returns {SourceArray} */
function fromMemory(name, array) {
  const { shape, data } = /** @type {NdArray} */ (Object(array));
  const label = `"${shortened(name, 40)}"`;
  if (!ArrayBuffer.isView(data) || !data.BYTES_PER_ELEMENT) throw malformed(`the data of ${label} is no typed array`);
  if (!Array.isArray(shape) || !shape.every((length) => Number.isInteger(length) && length >= 0)) {
    throw malformed(`${label} has no shape of whole numbers`);
  }
  if (sizeOf(shape) !== data.length) {
    throw malformed(`${label} has ${data.length} values, while its shape (${shape.join(", ")}) has ${sizeOf(shape)}`);
  }
  const isHalf = data.constructor.name === "Float16Array"; // only newer browsers have it
  const read = async () => (isHalf ? Float32Array.from(/** @type {Float32Array} */ (data)) : data);
  return { shape, objection: null, sizeBytes: data.byteLength, read };
}

/**
 * Return the examples' arrays by name, and a function that returns a text which changes whenever they do.
 * @param {Exclude<Examples, PhotoExamples>} examples
 * @returns {Promise<{arrays: Map<string, SourceArray>, stamp: () => Promise<string>}>}
 */
export async function openArrays(examples) {
  if ("npz" in examples && examples.npz) return openNpz(examples.npz);
  const given = Object.entries(/** @type {{arrays: Record<string, NdArray>}} */ (examples).arrays);
  if (!given.length) throw malformed("arrays is empty");
  const arrays = new Map(given.map(([name, array]) => [name, fromMemory(name, array)]));
  async function stamp() {
    const facts = [];
    for (const [name, { shape, data }] of given)
      facts.push(name, shape, data.constructor.name, await hashInBlocks(data));
    return JSON.stringify(facts);
  }
  return { arrays, stamp };
}
