/** Reads a file that a person has picked for a task, before there is a session or a manifest. */

import { filledColumn, filledLabels } from "../../manifest.js";
import { arrayRows } from "../array_rows.js";
import { misfit } from "../errors.js";
import { openNpz } from "./reading.js";

/** @import { Column, Labels } from "../../manifest.js" */

/** @param {Blob} file @param {readonly Column[]} columns @param {Labels | null} labels */
async function openRows(file, columns, labels) {
  const filled = columns.map(filledColumn);
  const inputs = filled.length > 1 ? filled.slice(0, -1) : filled; // a single column is also the target
  const layout = { inputs, target: filled[filled.length - 1], labels: filledLabels(labels), min_length: 1 };
  const data = await arrayRows((await openNpz(file)).arrays, layout);
  if (!data.size) throw misfit("it has no examples", "Pick another file");
  return { data, inputs };
}

/**
 * Return the number of rows in an `.npz` file. Throw `DataError` if it is damaged, or a value does not suit the task.
 * @param {Blob} file
 * @param {readonly Column[]} columns The model's inputs, and then its target: the `arrays` of a task's summary.
 * @param {Labels | null} [labels] The model's classes, if the labels are to be checked too.
 */
export async function checkNpz(file, columns, labels = null) {
  return (await openRows(file, columns, labels)).data.size;
}

/**
 * Return up to `count` random rows of an `.npz` file, to try a model on: their numbers, inputs by name, and target.
 * @param {Blob} file @param {readonly Column[]} columns As for `checkNpz`. @param {number} count
 */
export async function pickRows(file, columns, count) {
  const { data, inputs } = await openRows(file, columns, null);
  /** @type {Set<number>} */
  const picked = new Set();
  while (picked.size < Math.min(count, data.size)) picked.add(Math.floor(Math.random() * data.size));
  const rows = [...picked].sort((first, second) => first - second);
  const batch = data.take(rows);
  const named = Object.fromEntries(inputs.map(({ name }, at) => [name, batch[at]]));
  return { rows, inputs: named, target: batch[batch.length - 1] };
}
