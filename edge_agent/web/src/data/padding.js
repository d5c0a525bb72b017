/**
 * Pads a batch of sequences only as far as its longest row.
 *
 * The columns that have a `padding` share one free length, along their first axis after the rows. A row reaches from
 * the first to the last place that its attention mask marks. Without a mask it starts at 0, and ends at the last place
 * where any of those columns holds something other than its padding.
 */

import { sizeOf, zeros } from "../arrays.js";
import { columnsOf, maxLength } from "../manifest.js";
import { copyInto, fill, range, rowOf } from "./numbers.js";

/** @import { NdArray } from "../arrays.js" */
/** @import { Column, Manifest } from "../manifest.js" */
/** @import { Rows } from "./types.js" */
/** @typedef {Pick<Manifest, "inputs" | "target" | "min_length">} Layout */

const ROWS_AT_ONCE = 256;

/** @param {Column} column */
export function isSequence(column) {
  return column.padding !== null;
}

/** Return where each row of a batch of sequences starts, and its length. The batch may lack the target.
 * @param {Layout} manifest @param {NdArray[]} batch */
export function spans(manifest, batch) {
  const columns = columnsOf(manifest);
  const sequences = batch.map((array, at) => ({ array, ...columns[at] })).filter(isSequence);
  const masks = sequences.filter((sequence) => sequence.is_mask);
  return range(0, batch[0].shape[0]).map((row) => {
    let [start, end] = [Infinity, 0];
    for (const { array, padding } of masks.length ? masks : sequences) {
      const [values, perPlace] = [rowOf(array, row), sizeOf(array.shape.slice(2))];
      const isReal = (/** @type {number | bigint} */ value) => Number(value) !== padding;
      const first = values.findIndex(isReal);
      if (first < 0) continue;
      start = Math.min(start, masks.length ? Math.floor(first / perPlace) : 0);
      end = Math.max(end, Math.floor(values.findLastIndex(isReal) / perPlace) + 1);
    }
    return end ? { start, length: end - start } : { start: 0, length: 0 };
  });
}

/** Return the batch with each row's padding at its end, and no more of it than the longest row needs.
 * @param {Layout} manifest @param {NdArray[]} batch */
export function trim(manifest, batch) {
  if (maxLength(manifest) === null) return batch;
  const rows = spans(manifest, batch);
  const width = rows.reduce((longest, row) => Math.max(longest, row.length), manifest.min_length);
  return batch.map((array, at) => {
    const { padding } = manifest.inputs[at] ?? manifest.target;
    if (padding === null) return array;
    const perPlace = sizeOf(array.shape.slice(2));
    const trimmed = zeros(array.dtype, [rows.length, width, ...array.shape.slice(2)]);
    fill(trimmed.data, padding);
    for (const [row, { start, length }] of rows.entries()) {
      copyInto(rowOf(trimmed, row), rowOf(array, row).subarray(start * perPlace, (start + length) * perPlace));
    }
    return trimmed;
  });
}

/** Return, for each row of `data`, the length of a batch that holds only that row. It is 1 for fixed shapes.
 * @param {Layout} manifest @param {Pick<Rows, "size" | "take">} data */
export function rowLengths(manifest, data) {
  const lengths = new Int32Array(data.size).fill(1);
  if (maxLength(manifest) === null) return lengths;
  for (let start = 0; start < data.size; start += ROWS_AT_ONCE) {
    const rows = spans(manifest, data.take(range(start, Math.min(start + ROWS_AT_ONCE, data.size))));
    for (const [at, row] of rows.entries()) lengths[start + at] = Math.max(row.length, manifest.min_length);
  }
  return lengths;
}
