/**
 * The row floor: the fewest distinct rows that a device lets into one update.
 *
 * Rows can be reconstructed from a gradient of very few of them, so the agent declines any session that stays below its
 * owner's floor. `CountedRows` enforces that on the rows which training really used. The other checks only spare a
 * download or a training that could not pass. Rows are told apart by their place, and count only if they have a label.
 */

import { sizeOf } from "../arrays.js";
import { DeclinedError, TooLittleDataError } from "./errors.js";
import { hasLabel } from "./labels.js";
import { range, rowOf } from "./numbers.js";

/** @import { NdArray } from "../arrays.js" */
/** @import { Manifest } from "../manifest.js" */
/** @import { Recipe } from "../protocol/types.js" */
/** @import { Rows } from "./types.js" */

export const DEFAULT_MIN_ROWS = 8;
const ROWS_AT_ONCE = 32;

/** Notes whether batches have held `minRows` distinct rows with a label. */
export class CountedRows {
  #manifest;
  #minRows;
  /** @type {Set<number>} */
  #taken = new Set();

  /** @param {Manifest} manifest @param {number} minRows */
  constructor(manifest, minRows) {
    this.#manifest = manifest;
    this.#minRows = minRows;
  }

  get meetsFloor() {
    return this.#taken.size >= this.#minRows;
  }

  /** Count those of `rows` that have a label among their `targets`.
   * @param {ArrayLike<number>} rows @param {NdArray} targets */
  count(rows, targets) {
    for (let at = 0; at < rows.length && !this.meetsFloor; at++) {
      if (this.#isLabelled(targets, at)) this.#taken.add(rows[at]);
    }
  }

  /** @param {NdArray} targets @param {number} at */
  #isLabelled(targets, at) {
    const { labels, target } = this.#manifest;
    const data = rowOf(targets, at);
    if (labels) return hasLabel(labels, { data });
    if (target.padding === null) return true;
    // A language model predicts each token from those before it, so a row's first is no label.
    return data.subarray(sizeOf(targets.shape.slice(2))).some((token) => Number(token) !== target.padding);
  }
}

/** Return whether at least `minRows` rows of `data` have a label. It reads only as far as it must.
 * @param {Rows} data @param {Manifest} manifest @param {number} minRows */
export function hasRows(data, manifest, minRows) {
  const counted = new CountedRows(manifest, minRows);
  for (let start = 0; start < data.size && !counted.meetsFloor; start += ROWS_AT_ONCE) {
    const rows = range(start, Math.min(start + ROWS_AT_ONCE, data.size));
    counted.count(rows, data.targets(rows));
  }
  return counted.meetsFloor;
}

/** @param {string} cause Goes on with "fewer than ...". @param {number} minRows @param {string} fix */
function detailOf(cause, minRows, fix) {
  return `declined: ${cause} fewer than the ${minRows} distinct rows that this device requires behind an update; ${fix}`;
}

/** Return the error for data that is below the floor. @param {number} minRows */
function tooLittleData(minRows) {
  return new TooLittleDataError(
    `Training needs at least ${minRows} labelled examples, so that an update does not reveal any one. Add more.`,
    detailOf("its labelled data has", minRows, "give it more data"),
  );
}

/** Return the error for a recipe that touches too few rows. @param {Recipe} local @param {number} minRows */
export function tooLittleWork(local, minRows) {
  const [key, count] = local.steps ? ["local.steps", local.steps] : ["local.epochs", local.epochs || 1];
  const cause = `local.batch_size = ${local.batch_size} and ${key} = ${count} use`;
  return new DeclinedError(
    `The task would make an update from fewer than ${minRows} examples, which could reveal them. ` +
      "Its operator must ask for larger batches or more steps.",
    detailOf(cause, minRows, `raise local.batch_size or ${key}`),
  );
}

/** Throw `DeclinedError` if the steps take too few rows, however many the device has.
 * @param {Recipe} local @param {number} minBatch @param {number} minRows */
export function checkSteps(local, minBatch, minRows) {
  if (local.steps && local.steps * Math.max(local.batch_size, minBatch) < minRows) throw tooLittleWork(local, minRows);
}

/**
 * Throw `DeclinedError` if no order of the rows could meet the floor.
 * @param {Rows} whole @param {Rows} training `whole` less the held-out rows.
 * @param {Manifest} manifest @param {Recipe} local @param {number} minRows
 * @param {number} batchedRows The sum of the sizes of the session's batches.
 */
export function checkData(whole, training, manifest, local, minRows, batchedRows) {
  if (!hasRows(whole, manifest, minRows)) throw tooLittleData(minRows);
  if (!hasRows(training, manifest, minRows)) {
    throw new DeclinedError(
      `The task sets some examples aside for testing, which leaves fewer than the ${minRows} that training needs. ` +
        "Add more.",
      detailOf(`local.holdout = ${local.holdout} leaves`, minRows, "lower local.holdout"),
    );
  }
  if (batchedRows < minRows) throw tooLittleWork(local, minRows);
}
