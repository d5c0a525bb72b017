/** Checks the arrays of an `.npz` file or from an app's memory against a model, and serves them in batches. */

import { sizeOf, zeros } from "../arrays.js";
import { columnsOf, maxLength, shapeAt } from "../manifest.js";
import { hashInBlocks, hashOf } from "./bytes.js";
import { matchColumns, readColumns } from "./columns.js";
import { misfit } from "./errors.js";
import { copyInto } from "./numbers.js";
import { rowLengths, trim } from "./padding.js";

/** @import { Column, Labels } from "../manifest.js" */
/** @import { Layout } from "./padding.js" */
/** @import { Rows, SourceArray, Values } from "./types.js" */

/** Return some rows of one column, in the column's type.
 * @param {Values} values @param {Column} column @param {number} width @param {ArrayLike<number>} rows */
function gather(values, column, width, rows) {
  const shape = shapeAt(column, width);
  const [batch, perRow] = [zeros(column.dtype, [rows.length, ...shape]), sizeOf(shape)];
  for (let at = 0; at < rows.length; at++) {
    copyInto(batch.data, values.subarray(rows[at] * perRow, (rows[at] + 1) * perRow), at * perRow);
  }
  return batch;
}

/**
 * Return the rows of `arrays`, or throw `DataError` unless every value suits the model.
 * @param {Map<string, SourceArray>} arrays @param {Layout & {labels: Labels | null}} manifest
 * @returns {Promise<Rows>}
 */
export async function arrayRows(arrays, manifest) {
  const columns = columnsOf(manifest);
  const { found, rows: size, width } = matchColumns(arrays, columns);
  const stored = await readColumns(found, columns, manifest.labels);
  const limit = maxLength(manifest);
  /** @type {string[]} */
  const knownKeys = [];

  /** @type {Rows} */
  const data = {
    size,
    take(rows) {
      const batch = columns.map((column, at) => gather(stored[at], column, width, rows));
      return trim(manifest, batch);
    },
    targets(rows) {
      const last = columns.length - 1;
      return limit === null ? gather(stored[last], manifest.target, width, rows) : data.take(rows)[last];
    },
    keys: (rows) => Promise.all(Array.from(rows, keyOf)),
  };

  /** @param {number} row */
  async function keyOf(row) {
    if (!knownKeys[row]) {
      const inputs = data.take([row]).slice(0, -1);
      knownKeys[row] = await hashOf((await Promise.all(inputs.map((input) => hashInBlocks(input.data)))).join());
    }
    return knownKeys[row];
  }

  if (limit !== null && width > limit) {
    const lengths = rowLengths(manifest, data);
    const row = lengths.findIndex((length) => length > limit);
    if (row >= 0) {
      throw misfit(`row ${row} has a length of ${lengths[row]}, but the model takes at most ${limit}`, "Truncate it");
    }
  }
  return data;
}
