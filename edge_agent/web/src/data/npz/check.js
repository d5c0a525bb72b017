/** Checks a file that a person has picked against a task, before there is a session or a manifest. */

import { filledColumn, filledLabels } from "../../manifest.js";
import { arrayRows } from "../array_rows.js";
import { misfit } from "../errors.js";
import { openNpz } from "./reading.js";

/** @import { Column, Labels } from "../../manifest.js" */

/**
 * Return the number of rows in an `.npz` file. Throw `DataError` if it is damaged, or a value does not suit the task.
 * @param {Blob} file
 * @param {readonly Column[]} columns The model's inputs, and then its target: the `arrays` of a task's summary.
 * @param {Labels | null} [labels] The model's classes, if the labels are to be checked too.
 */
export async function checkNpz(file, columns, labels = null) {
  const filled = columns.map(filledColumn);
  const inputs = filled.length > 1 ? filled.slice(0, -1) : filled; // a single column is also the target
  const layout = { inputs, target: filled[filled.length - 1], labels: filledLabels(labels), min_length: 1 };
  const { size } = await arrayRows((await openNpz(file)).arrays, layout);
  if (!size) throw misfit("it has no examples", "Pick another file");
  return size;
}
