/** Cuts a device's rows into the batches of a session, by the rules in `docs/reference/task-file.md`. */

/**
 * @import {Recipe} from "../protocol/types.js"
 * @import {Random} from "./random.js"
 */

/** Return the recipe's batch size, raised to the model's smallest. @param {Recipe} recipe @param {number} minBatch */
export function fullBatchSize(recipe, minBatch) {
  return Math.max(recipe.batch_size, minBatch);
}

/** Return the steps and batched rows of a session on `size` rows. @param {number} size @param {Recipe} recipe @param {number} minBatch */
export function planned(size, recipe, minBatch) {
  const batchSize = Math.min(fullBatchSize(recipe, minBatch), size);
  if (recipe.steps) return { steps: recipe.steps, batched: recipe.steps * batchSize };
  const rest = size % batchSize;
  const used = rest >= minBatch ? size : size - rest;
  const epochs = recipe.epochs ?? 1;
  return { steps: epochs * Math.ceil(used / batchSize), batched: epochs * used };
}

/**
 * Yield the row numbers of each batch. Each pass over the `size` rows is a new shuffle.
 *
 * With `epochs`, a pass ends with a smaller batch of the rows that are left, if they are at least `minBatch`. With
 * `steps`, every batch is full, and passes go on until there have been that many batches.
 *
 * @param {number} size @param {Recipe} recipe @param {number} minBatch @param {Random} random
 * @returns {Generator<Int32Array, void>}
 */
export function* batches(size, recipe, minBatch, random) {
  const batchSize = Math.min(fullBatchSize(recipe, minBatch), size);
  const smallest = recipe.steps ? batchSize : minBatch;
  let left = planned(size, recipe, minBatch).steps;
  while (left > 0) {
    const order = random.permutation(size);
    for (let start = 0; start + smallest <= size && left > 0; start += batchSize, left--) {
      yield order.subarray(start, start + batchSize);
    }
  }
}

/** Return the `rows` repeated up to `size` of them. @param {Int32Array} rows @param {number} size */
export function filled(rows, size) {
  return new Int32Array(size).map((_, at) => rows[at % rows.length]);
}

/** Return the starts and ends of the fewest nearly equal groups of at most `most`, the larger first. @param {number} size @param {number} most */
export function evenGroups(size, most) {
  const count = Math.ceil(size / most);
  const startOf = (/** @type {number} */ group) => group * Math.floor(size / count) + Math.min(group, size % count);
  return Array.from({ length: count }, (_, group) => ({ start: startOf(group), end: startOf(group + 1) }));
}
