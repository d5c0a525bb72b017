/** Finds each of a model's columns (its inputs and its target) among the user's arrays, and checks its values. */

import { sizeOf, TYPED_ARRAYS, zeros } from "../arrays.js";
import { shapeAt } from "../manifest.js";
import { checkSize } from "./bytes.js";
import { misfit, shortened } from "./errors.js";
import { isIgnored } from "./labels.js";
import { copyInto } from "./numbers.js";
import { isSequence } from "./padding.js";

/** @import { Column, Labels } from "../manifest.js" */
/** @import { SourceArray, Values } from "./types.js" */

/** The target, as fedwatt and Hugging Face call it. */
const OTHER_NAMES = new Map([
  ["y", "labels"],
  ["labels", "y"],
]);

/** For each type of whole numbers, its lowest value and the first that is too high. */
const WHOLE_RANGES = new Map([
  ["int64", [-(2 ** 63), 2 ** 63]],
  ["int32", [-(2 ** 31), 2 ** 31]],
  ["int16", [-(2 ** 15), 2 ** 15]],
  ["int8", [-128, 128]],
  ["uint8", [0, 256]],
  ["bool", [0, 2]],
]);

/** Return the length to which an array's rows are padded, if `column` is a sequence.
 * @param {SourceArray} array @param {Column} column */
function widthOf(array, column) {
  return Math.max(Math.floor(sizeOf(array.shape.slice(1)) / Math.max(sizeOf(column.shape.slice(1)), 1)), 1);
}

/** Return the array with the column's name, in any case. `wanted` has the names of all columns, in lower case.
 * @param {Map<string, SourceArray>} arrays @param {string} name @param {Set<string>} wanted */
function findByName(arrays, name, wanted) {
  const names = [...arrays.keys()];
  let matches = arrays.has(name) ? [name] : names.filter((each) => each.toLowerCase() === name.toLowerCase());
  const otherName = OTHER_NAMES.get(name);
  if (!matches.length && otherName && !wanted.has(otherName)) matches = [otherName];
  const found = matches.length === 1 && arrays.get(matches[0]);
  if (found) return found;
  // An array that the model does not use is probably this one under another name.
  const mayBeMisnamed = matches.length > 1 || names.some((each) => !wanted.has(each.toLowerCase()));
  const listing = shortened(names.map((each) => `"${each}"`).join(", "));
  throw misfit(`it has no array "${name}", only ${listing}`, mayBeMisnamed ? "Rename one" : "Add it");
}

/** @param {SourceArray} array @param {Column} column */
function checkShape(array, column) {
  const shape = shapeAt(column, widthOf(array, column));
  // A missing or extra dimension of size 1 changes no value's meaning.
  const [given, needed] = [array.shape.slice(1), shape].map((lengths) => lengths.filter((each) => each !== 1).join());
  if (!array.shape.length || given !== needed) {
    const wanted = ["N", ...(isSequence(column) ? ["length", ...shape.slice(1)] : shape)].join(", ");
    const cause = `${column.name} has shape (${array.shape.join(", ")}), but the model takes (${wanted})`;
    throw misfit(cause, "Reshape it");
  }
}

/** Return the number that all these columns share, or throw `DataError`.
 * @param {[Column, number][]} numbers @param {string} cause @param {string} fix */
function shared(numbers, cause, fix) {
  if (numbers.some(([, number]) => number !== numbers[0][1])) {
    throw misfit(`${cause} (${numbers.map(([column, number]) => `${column.name}: ${number}`).join(", ")})`, fix);
  }
  return numbers[0]?.[1] ?? 0;
}

/**
 * Return the array for each column, their number of `rows`, and the `width` to which sequences are padded.
 * Throw `DataError` unless their names, types, shapes and sizes fit. No value is read.
 * @param {Map<string, SourceArray>} arrays @param {readonly Column[]} columns
 */
export function matchColumns(arrays, columns) {
  const wanted = new Set(columns.map((column) => column.name.toLowerCase()));
  const found = columns.map((column) => {
    const array = findByName(arrays, column.name, wanted);
    if (array.objection) throw misfit(`${column.name} holds no plain numbers`, array.objection);
    checkShape(array, column);
    return array;
  });
  const rows = shared(
    columns.map((column, at) => [column, found[at].shape[0]]),
    "its arrays differ in length",
    "Give each one row per example",
  );
  const width = shared(
    columns.flatMap((column, at) => (isSequence(column) ? [[column, widthOf(found[at], column)]] : [])),
    "its sequences differ in width",
    "Pad them all to the same one",
  );
  const sizeBytes = [...new Set(found)].reduce((sum, array) => sum + array.sizeBytes, 0);
  checkSize(sizeBytes, "Use fewer examples, or a smaller type such as float32 or uint8");
  return { found, rows, width };
}

/** Throw `DataError` if a value would change, other than by rounding, in the column's type.
 * @param {Values} values @param {Column} column */
function checkType(values, { name, dtype, allows_nan }) {
  const bounds = WHOLE_RANGES.get(dtype);
  const areFloats = values instanceof Float32Array || values instanceof Float64Array;
  if (areFloats) {
    const isSingle = dtype === "float32";
    for (let at = 0; at < values.length; at++) {
      const value = isSingle ? Math.fround(values[at]) : values[at];
      if (!Number.isFinite(value) && !(allows_nan && Number.isNaN(value))) {
        throw misfit(`${name} holds NaN, infinity or values too large for it`, "Mend or drop those rows");
      }
    }
  }
  if (!bounds) return;
  const [lowest, tooHigh] = bounds;
  for (let at = 0; at < values.length; at++) {
    const value = values[at];
    if (value < lowest || value >= tooHigh || (areFloats && !Number.isInteger(value))) {
      throw misfit(`${name} holds ${value}, but the model takes ${dtype}`, `Convert it to ${dtype}`);
    }
  }
}

/** Throw `DataError` if an index or a label is out of the model's range.
 * @param {Values} values @param {Column} column @param {Labels | null} labels */
function checkRange(values, { name, dtype, limit, padding }, labels) {
  if (!limit && !labels) return;
  for (let at = 0; at < values.length; at++) {
    const value = dtype === "float32" ? Math.fround(Number(values[at])) : Number(values[at]);
    if (limit && (value < 0 || value >= limit) && value !== padding) {
      throw misfit(`${name} holds ${values[at]}, but the model looks it up in a table of ${limit} rows`, "Renumber it");
    }
    if (labels && (value < 0 || value > labels.classes - 1) && !isIgnored(labels, value)) {
      const cause = `${name} holds the label ${values[at]}, but the model has ${labels.classes} classes`;
      throw misfit(cause, `Number them from 0 to ${labels.classes - 1}`);
    }
  }
}

/**
 * Return the values of each column, or throw `DataError` if the model cannot take one. `labels` describes the last.
 * They keep their own type unless the column's is smaller, so that pictures of bytes stay bytes until a batch is made.
 * @param {SourceArray[]} found @param {readonly Column[]} columns @param {Labels | null} labels
 */
export async function readColumns(found, columns, labels) {
  /** @type {Values[]} */
  const stored = [];
  for (const [at, column] of columns.entries()) {
    const twin = columns.findIndex((other) => other.name === column.name && other.dtype === column.dtype);
    let values = twin < at ? stored[twin] : await found[at].read(); // an autoencoder's input is also its target
    checkType(values, column);
    checkRange(values, column, at === columns.length - 1 ? labels : null);
    if (values.BYTES_PER_ELEMENT > TYPED_ARRAYS[column.dtype].BYTES_PER_ELEMENT) {
      const smaller = zeros(column.dtype, [values.length]).data;
      copyInto(smaller, values);
      values = smaller;
    }
    stored.push(values);
  }
  return stored;
}
