/** The types of a device's data, as an app gives it and as training reads it. */

/** @import { NdArray } from "../arrays.js" */

/**
 * What an app gives the agent. Each form can be posted to a worker. A label is a class's name or its number.
 * Prediction needs no labels, and nor does a model whose target is its input.
 * @typedef {{arrays: Record<string, NdArray>} | {npz: Blob} | {photos: Blob[], labels?: (string | number)[]}} Examples
 */

/**
 * Anything that training or scoring can take batches from. Rows are given by their numbers.
 * @typedef {object} Rows
 * @property {number} size
 * @property {(rows: ArrayLike<number>) => NdArray[]} take Returns a batch in the model's types and shapes: the inputs,
 *   and then the target. Sequences are padded only to the longest of these rows.
 * @property {(rows: ArrayLike<number>) => NdArray} targets Returns only the target.
 * @property {(rows: ArrayLike<number>) => Promise<string[]>} keys Returns the hash of each row's inputs, or of its file.
 */

/**
 * All of a device's rows.
 * @typedef {object} Whole
 * @property {string} fingerprint Equal for two datasets only if they have the same content, and suit the same model.
 * @property {Skipped[]} skipped The photos that were left out.
 * @property {number[]} [draws] For rows that have no lasting order, a fixed number from 0 to 1 each. See `holdOut`.
 * @typedef {Rows & Whole} Dataset
 * @typedef {{index: number, cause: string}} Skipped
 */

/**
 * Is awaited between the pieces of a long job. It lets the worker hear messages, and throws if the job is cancelled.
 * @typedef {() => Promise<void>} Checkpoint
 */

/**
 * Numbers in row order, of any type that data may come in.
 * @typedef {NdArray["data"] | Uint8ClampedArray | Uint16Array | Uint32Array | BigUint64Array} Values
 */

/**
 * An array of the user's data, whose values have not been read yet.
 * @typedef {object} SourceArray
 * @property {number[]} shape
 * @property {string | null} objection Why no model can take its type, and the fix. Null if it holds plain numbers.
 * @property {number} sizeBytes The memory that `read` needs.
 * @property {() => Promise<Values>} read
 */

export {};
