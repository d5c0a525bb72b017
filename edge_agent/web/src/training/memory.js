/**
 * Estimates the memory of a session, and fits its work into what a page may take.
 *
 * A phone's browser kills a page that takes too much, with no error that could be caught. So a step is taken whole if
 * that fits, and otherwise in micro-batches if the bundle says that those give the same result. If neither fits, the
 * session is declined.
 */

import { bytesOf, columnsOf, maxLength, noiseSize, shapeAt, weightsOf } from "../manifest.js";
import { fullBatchSize } from "./batches.js";
import { TooLittleMemoryError } from "./errors.js";
import { afterPrefix, frozenFiles, needsGradients, stepKind } from "./files.js";
import { isDeferred } from "./noise.js";
import { stateArrays } from "./optimizers.js";
import { sum, totalBytes } from "./tensors.js";

/**
 * @import {Manifest, PerBatch} from "../manifest.js"
 * @import {Recipe} from "../protocol/types.js"
 */

/**
 * @typedef {() => number | null} Longest Returns the length of the data's longest row. That takes a pass over the
 *   data, so it is called only if rows of the model's greatest length would not fit.
 * @typedef {((length: number) => number) | null} Plan The most rows of a micro-batch of this length, or null if steps
 *   are taken whole.
 */

const GIB = 2 ** 30;
export const MAX_MEMORY_BYTES = 3 * GIB; // WebAssembly has addresses of 32 bits
const SLACK = 1.5; // the runtime takes this multiple of the working memory that export has counted
const SCORING_BYTES = 2 ** 27; // a single row may need more
const PREFIX_BATCH_BYTES = 2 ** 24;
const MAX_ROWS = 128; // larger batches are no faster
const FEATURE_SHARE = 1 / 8; // of the memory, for the cached output of a frozen prefix
// A tensor lies in WebAssembly's memory and in JavaScript's, and one that a step changes is an input and an output.
const FROZEN_COPIES = 2;
const STATE_COPIES = 4;
const SESSION_COPIES = 2; // of the weights: as they were downloaded, and decoded

/**
 * Return the memory for a session's tensors: an eighth of the device's, from 256 MiB to 1 GiB. Only Chrome tells the
 * device's memory. The browser and the runtime's code come on top.
 *
 * @param {number} deviceGib
 */
export function defaultMemoryBytes(deviceGib = 4) {
  return Math.min(Math.max(deviceGib / 8, 0.25), 1) * GIB;
}

/** Return the cost of batches that are padded to `length`. Null means the greatest. @param {PerBatch} cost @param {number | null} length @returns {PerBatch} */
export function costAt(cost, length) {
  const points = cost.by_length ?? [];
  const after = length === null ? -1 : points.findIndex(([known]) => known >= length);
  if (length === null || after < 0) return cost;
  const [low, high] = [points[Math.max(after - 1, 0)], points[after]];
  const share = after ? (length - low[0]) / (high[0] - low[0]) : 0;
  const between = (/** @type {number} */ at) => Math.ceil(low[at] + share * (high[at] - low[at]));
  return { fixed: between(1), per_example: between(2) };
}

/** Return the working memory for each row that is evaluated. @param {Manifest} manifest @param {number | null} length */
function rowBytes(manifest, length) {
  // An older bundle states only the memory of a training step, which is more.
  return Math.max(costAt(manifest.eval_bytes ?? manifest.train_bytes.sgd, length).per_example, 1);
}

/** Return the most rows to evaluate in one batch. @param {Manifest} manifest @param {number | null} length @param {number} budgetBytes */
export function rowsAtOnce(manifest, length, budgetBytes) {
  return Math.max(Math.min(Math.floor(budgetBytes / rowBytes(manifest, length)), MAX_ROWS), manifest.min_batch);
}

/** Return the most rows to take through a frozen prefix in one batch. @param {PerBatch} workingBytes */
export function prefixRowsAtOnce(workingBytes) {
  return Math.max(Math.min(Math.floor(PREFIX_BATCH_BYTES / Math.max(workingBytes.per_example, 1)), MAX_ROWS), 1);
}

/** @param {number} memoryBytes */
export function featureCacheBytes(memoryBytes) {
  return FEATURE_SHARE * memoryBytes;
}

/** @param {Manifest} manifest */
function frozenBytes(manifest) {
  return sum(frozenFiles(manifest).map((file) => file.size_bytes));
}

/** Return the memory that any use of the model takes before its first batch. @param {Manifest} whole @param {number} memoryBytes */
function modelBytes(whole, memoryBytes) {
  const tensorBytes = FROZEN_COPIES * frozenBytes(whole) + SESSION_COPIES * totalBytes(weightsOf(whole));
  if (!whole.prefix) return tensorBytes;
  const { fixed, per_example } = whole.prefix.working_bytes;
  return tensorBytes + SLACK * Math.max(fixed + per_example, PREFIX_BATCH_BYTES) + featureCacheBytes(memoryBytes);
}

/** @param {string} work @param {number} neededBytes @param {number} memoryBytes */
function shortage(work, neededBytes, memoryBytes) {
  const [needed, room] = [neededBytes, memoryBytes].map((bytes) => Math.round(bytes / 1e6).toLocaleString("en"));
  return `${work} needs about ${needed} MB of memory, and this browser has ${room} MB for it`;
}

/**
 * Return the working memory for a batch of held-out rows, or throw `TooLittleMemoryError` if none would fit.
 *
 * @param {Manifest} whole @param {number} memoryBytes @param {Longest} longest
 */
export function scoringBudgetBytes(whole, memoryBytes, longest) {
  const manifest = afterPrefix(whole);
  const fixedBytes = modelBytes(whole, memoryBytes) + totalBytes(weightsOf(whole));
  const leastBytes = (/** @type {number | null} */ length) =>
    fixedBytes + SLACK * rowBytes(manifest, length) * manifest.min_batch;
  if (leastBytes(null) > memoryBytes && leastBytes(longest()) > memoryBytes) {
    throw new TooLittleMemoryError(`${shortage("one row", leastBytes(null), memoryBytes)}; use a smaller model`);
  }
  return Math.min((memoryBytes - fixedBytes) / SLACK, SCORING_BYTES);
}

/** The memory of training steps by one recipe. */
export class StepMemory {
  #whole;
  #manifest;
  #recipe;
  #memoryBytes;

  /** @param {Manifest} whole @param {Recipe} recipe @param {number} memoryBytes */
  constructor(whole, recipe, memoryBytes) {
    this.#whole = whole;
    this.#manifest = afterPrefix(whole);
    this.#recipe = recipe;
    this.#memoryBytes = memoryBytes;
  }

  /**
   * Return the peak memory of steps on `rows` rows of this `length`, whole or `microRows` at a time.
   *
   * @param {number} rows @param {number | null} length @param {number | null} microRows
   */
  neededBytes(rows, length, microRows = null) {
    const manifest = this.#manifest;
    const recipe = this.#recipe;
    const kind = stepKind(recipe);
    const parameterBytes = totalBytes(manifest.parameters);
    const weightsBytes = totalBytes(weightsOf(manifest));
    const momentumBytes = kind === "momentum" ? parameterBytes : 0;

    let copies = recipe.proximal_mu ? 1 : 0; // of the parameters, beside the trainer's
    if (microRows || needsGradients(recipe)) copies += stateArrays(recipe);
    if (microRows) copies += 2; // the sum of the gradients, and that of one micro-batch

    const step = costAt(manifest.train_bytes[kind], length); // this counts the graph's tensors too
    const fixedBytes = Math.max(step.fixed - frozenBytes(manifest) - 2 * weightsBytes - momentumBytes, 0);
    return sum([
      modelBytes(this.#whole, this.#memoryBytes),
      STATE_COPIES * (weightsBytes + momentumBytes) + copies * parameterBytes,
      SLACK * (fixedBytes + step.per_example * (microRows ?? rows)),
      this.#batchBytes(rows, length, microRows ?? rows),
    ]);
  }

  /**
   * Return how to take the steps on data of `size` rows, or throw `TooLittleMemoryError`.
   *
   * @param {number} size @param {Longest} longest @returns {Plan}
   */
  plan(size, longest) {
    const rows = Math.min(fullBatchSize(this.#recipe, this.#manifest.min_batch), size);
    if (this.#fits(rows, null)) return null;
    const length = longest();
    if (this.#fits(rows, length)) return null;
    if (this.#fitsSplit(rows, length)) {
      return (batchLength) => mostThat((microRows) => this.#fits(rows, batchLength, microRows), rows) || 1;
    }
    throw new TooLittleMemoryError(this.#advice());
  }

  /** Return the plan for full batches of the greatest length, so that declining shows nothing of the data. */
  planWithoutData() {
    return this.plan(Number.POSITIVE_INFINITY, () => null);
  }

  /** @param {number} rows @param {number | null} length @param {number | null} microRows */
  #fits(rows, length, microRows = null) {
    return this.neededBytes(rows, length, microRows) <= this.#memoryBytes;
  }

  /** Return whether steps would fit in micro-batches. @param {number} rows @param {number | null} length */
  #fitsSplit(rows, length) {
    return Boolean(this.#manifest.accumulation) && this.#fits(rows, length, 1);
  }

  /** Return JavaScript's copy of a batch, of whose deferred noise only `rowsAtOnce` rows exist. @param {number} rows @param {number | null} length @param {number} rowsAtOnce */
  #batchBytes(rows, length, rowsAtOnce) {
    const manifest = this.#manifest;
    const width = length ?? maxLength(manifest) ?? 1;
    const data = columnsOf(manifest).map((column) => rows * bytesOf({ ...column, shape: shapeAt(column, width) }));
    const counts = manifest.train_noise.map((noise) => {
      const count = noiseSize(noise, rows, width);
      return isDeferred(noise, count) ? noiseSize(noise, rowsAtOnce, width) : count;
    });
    return sum(data) + Float32Array.BYTES_PER_ELEMENT * sum(counts);
  }

  /** Say what would fit. The coordinator is told, so the figures are for full batches of the greatest length. */
  #advice() {
    const { min_batch, min_length } = this.#manifest;
    const rows = fullBatchSize(this.#recipe, min_batch);
    const length = maxLength(this.#manifest);
    const mostRows = mostThat((fewer) => this.#fits(fewer, null), rows);
    const mostLength = mostThat((shorter) => this.#fits(rows, shorter) || this.#fitsSplit(rows, shorter), length ?? 0);
    const fixes = [];
    if (mostRows >= min_batch) fixes.push(`set local.batch_size to ${mostRows} or less`);
    if (length && mostLength >= min_length) fixes.push(`export with --max-length ${mostLength} or less`);
    const work = `a step of ${rows} rows${length ? ` of ${length} tokens` : ""}`;
    const fix = fixes.join(", or ") || "no batch size would fit, so use a smaller model";
    return `${shortage(work, this.neededBytes(rows, null), this.#memoryBytes)}; ${fix}`;
  }
}

/** Return the greatest count from 1 to `limit` that `fits`, or 0, by bisection. @param {(count: number) => boolean} fits @param {number} limit */
function mostThat(fits, limit) {
  let [low, high] = [0, limit];
  while (low < high) {
    const middle = low + Math.ceil((high - low) / 2);
    if (fits(middle)) low = middle;
    else high = middle - 1;
  }
  return low;
}
