/** Runs a model on rows that have no labels, a batch at a time. */

import { DataError } from "../data/errors.js";
import { loadInputs } from "../data/loader.js";
import { range, rowOf } from "../data/numbers.js";
import { spans } from "../data/padding.js";
import { maxLength } from "../manifest.js";
import { decodeLabels, decodeOutputs, predictsNextToken } from "./decoding.js";

/** @import { NdArray } from "../arrays.js" */
/** @import { Examples } from "../data/types.js" */
/** @import { Manifest } from "../manifest.js" */
/** @import { Answer } from "./decoding.js" */

/** Return the place at which each row's padding starts, or null if the model's inputs do not show that.
 * @param {Manifest} manifest @param {NdArray[]} inputs */
export function lengthsOf(manifest, inputs) {
  if (maxLength(manifest)) return spans(manifest, inputs).map((span) => span.length);
  // The length is fixed, but rows may be padded all the same.
  const { text } = manifest;
  const byRole = (/** @type {string} */ role) => inputs[text?.roles.indexOf(role) ?? -1];
  const mask = byRole("mask") ?? inputs[manifest.inputs.findIndex((column) => column.name === "attention_mask")];
  const [array, padding] = mask ? [mask, 0] : [byRole("ids"), text?.pad_id];
  if (array?.shape.length !== 2) return null;
  return range(0, array.shape[0]).map((row) => rowOf(array, row).findLastIndex((id) => Number(id) !== padding) + 1);
}

/**
 * Return the prediction for each example, in order. Throw `DataError` if the examples do not fit the model.
 * @param {Examples} examples @param {Manifest} manifest
 * @param {(inputs: NdArray[]) => Promise<NdArray[] | {labels: NdArray}>} run Returns the model's outputs for a batch,
 *   or the labels that it predicts if its bundle is too old to give scores.
 * @param {number} rowsAtOnce The largest batch.
 */
export async function predict(examples, manifest, run, rowsAtOnce) {
  if (manifest.prediction?.kind === "none") {
    throw new DataError("This model cannot predict, as its output needs the labels or is not one for each example.");
  }
  const data = await loadInputs(examples, manifest);
  // A language model's output has the whole vocabulary at every token, so its rows go one by one.
  const batchSize = predictsNextToken(manifest) ? 1 : rowsAtOnce;
  /** @type {Answer[][]} */
  const batches = [];
  for (let start = 0; start < data.size; start += batchSize) {
    const rows = range(start, Math.min(start + batchSize, data.size));
    const inputs = await data.take(rows);
    const lengths = lengthsOf(manifest, inputs);
    const result = await run(inputs);
    if (Array.isArray(result)) batches.push(decodeOutputs(manifest, result, rows.length, lengths));
    else batches.push(decodeLabels(manifest, result.labels));
  }
  return batches.flat();
}
