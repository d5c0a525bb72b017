/** Subsets of a dataset, such as the rows that a device holds out for scoring. */

import { range } from "./numbers.js";

/** @import { Rows } from "./types.js" */

/** The golden ratio minus 1. The fractional parts of its multiples spread evenly from 0 to 1. */
const GOLDEN = (Math.sqrt(5) - 1) / 2;

/** Return the rows of `whole` that have these numbers. @param {Rows} whole @param {ArrayLike<number>} members
 * @returns {Rows} */
export function subset(whole, members) {
  const places = (/** @type {ArrayLike<number>} */ rows) => Array.from(rows, (row) => members[row]);
  return {
    size: members.length,
    take: (rows) => whole.take(places(rows)),
    targets: (rows) => whole.targets(places(rows)),
    keys: (rows) => whole.keys(places(rows)),
  };
}

/**
 * Split a dataset into the rows to train on, and about `share` of its rows to score on.
 *
 * A row of an array stays on its side when rows are appended. A photo's side follows from its content, so it stays
 * whatever is added or removed. If no row would be held out, or fewer than `minBatch` left, nothing is held out.
 * @param {Rows & {draws?: number[]}} data @param {number | null | undefined} share @param {number} minBatch
 * @returns {[Rows, Rows | null]}
 */
export function holdOut(data, share, minBatch) {
  if (!share) return [data, null];
  const isHeld = (/** @type {number} */ row) => (data.draws?.[row] ?? ((row + 1) * GOLDEN) % 1) < share;
  const rows = range(0, data.size);
  const [training, held] = [rows.filter((row) => !isHeld(row)), rows.filter(isHeld)];
  return held.length && training.length >= minBatch ? [subset(data, training), subset(data, held)] : [data, null];
}
