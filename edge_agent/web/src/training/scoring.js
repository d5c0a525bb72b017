/**
 * Scores weights on held-out rows. It works a batch at a time, but gives the figures of all the rows as one batch.
 *
 * The mean of the batches' losses is wrong for a loss with class weights, masks or sums. So the evaluation graph gives
 * *parts* of the loss, which are combined across batches, and a second small graph computes the figures from them.
 */

import { isIgnored, rowLengths, subset } from "../data/index.js";
import { range } from "../data/numbers.js";
import { EVAL_GRAPH, lengthOf, maxLength } from "../manifest.js";
import { named } from "../runtime/index.js";
import { evenGroups } from "./batches.js";
import { afterPrefix, fileToRun } from "./files.js";
import { rowsAtOnce } from "./memory.js";
import { drawNoise, wholeNoise } from "./noise.js";
import { PartTotal } from "./parts.js";
import { Random } from "./random.js";
import { finite, talliesFor } from "./statistics.js";
import { sum } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Checkpoint, Rows} from "../data/types.js"
 * @import {Manifest, Scoring} from "../manifest.js"
 * @import {Assign, Score} from "../protocol/types.js"
 * @import {Bundle} from "./bundle.js"
 * @import {Take} from "./feed.js"
 */

/**
 * Yields the graph's `outputs` and the target for each array of row numbers.
 *
 * @typedef {(batches: number[][], outputs: string[]) => AsyncGenerator<[Record<string, NdArray>, NdArray]>} Evaluate
 */

const MAX_PADDING = 0.25; // of a row, among rows that are sorted by length

/**
 * Return the score of all the rows of `data`. A statistic is left out if it rests on fewer than `minRows` rows.
 *
 * @param {Bundle} bundle @param {Rows} data @param {readonly NdArray[]} weights
 * @param {{take: Take, statistics: Assign["statistics"], minRows: number, budgetBytes: number, checkpoint: Checkpoint}} terms
 * @returns {Promise<Score>}
 */
export async function score(bundle, data, weights, { take, statistics, minRows, budgetBytes, checkpoint }) {
  const manifest = afterPrefix(bundle.manifest);
  const graph = await bundle.graph(fileToRun(bundle.manifest, EVAL_GRAPH));
  const model = { ...named("f", await bundle.frozen()), ...named("w", weights) };
  const tallies = talliesFor(manifest, statistics);

  /** @type {Evaluate} */
  async function* evaluate(batches, outputs) {
    const random = new Random(0); // for a model that samples in evaluation too
    const wanted = [...new Set([...outputs, ...tallies.flatMap((tally) => tally.outputs)])];
    for (const rows of batches) {
      await checkpoint();
      const batch = await take(rows);
      const noise = drawNoise(manifest.eval_noise, rows.length, lengthOf(manifest, batch), random).map(wholeNoise);
      const values = await graph.run({ ...model, ...named("d", [...batch, ...noise]) }, wanted);
      const target = batch[manifest.inputs.length];
      for (const tally of tallies) tally.observe(values, target);
      yield [values, target];
    }
  }

  const { scoring } = manifest;
  const scores = [];
  if (scoring) {
    // Sums do not depend on the rows' order. A loss that keeps a value for each row might.
    const maySort = scoring.parts.every((part) => part.combine !== "rows");
    for (const rows of await groupsOf(data, scoring.max_rows)) {
      const batches = planBatches(manifest, data, rows, maySort, budgetBytes);
      scores.push(await scoreFromParts(bundle, scoring, evaluate, batches));
    }
  } else {
    scores.push(...(await scoreEachBatch(manifest, data, evaluate, budgetBytes)));
  }
  const scored = scoring && scores.length === 1 ? scores[0] : averaged(scores, scoring !== null);
  return Object.assign(scored, ...tallies.filter((tally) => tally.rows >= minRows).map((tally) => tally.result()));
}

/** Return the rows in equal groups of at most `maxRows`, which do not depend on the file's order. @param {Rows} data @param {number} maxRows */
async function groupsOf(data, maxRows) {
  const rows = range(0, data.size);
  if (data.size <= maxRows) return [rows];
  const keys = await data.keys(rows);
  rows.sort((first, second) => keys[first].localeCompare(keys[second], "en"));
  return evenGroups(data.size, maxRows).map(({ start, end }) => rows.slice(start, end));
}

/**
 * Divide `rows` into batches within the budget. If `maySort`, sequences of like length share a batch, the longest first.
 *
 * @param {Manifest} manifest @param {Rows} data @param {number[]} rows @param {boolean} maySort @param {number} budgetBytes
 */
function planBatches(manifest, data, rows, maySort, budgetBytes) {
  if (maxLength(manifest) === null) {
    const groups = evenGroups(rows.length, rowsAtOnce(manifest, null, budgetBytes));
    return groups.map(({ start, end }) => rows.slice(start, end));
  }
  const lengths = rowLengths(manifest, subset(data, rows));
  const order = [...rows.keys()];
  if (maySort) order.sort((first, second) => lengths[second] - lengths[first]);
  /** @type {number[][]} */
  const batches = [];
  let longest = 0;
  for (const at of order) {
    longest = Math.max(longest, lengths[at]);
    const last = batches.at(-1);
    const isTooShort = maySort && lengths[at] < (1 - MAX_PADDING) * longest;
    if (last && last.length < rowsAtOnce(manifest, longest, budgetBytes) && !isTooShort) {
      last.push(rows[at]);
    } else {
      batches.push([rows[at]]);
      longest = lengths[at];
    }
  }
  return batches;
}

/** Score the rows of `batches` as if they were one batch. @param {Bundle} bundle @param {Scoring} scoring @param {Evaluate} evaluate @param {number[][]} batches @returns {Promise<Score>} */
async function scoreFromParts(bundle, scoring, evaluate, batches) {
  const totals = scoring.parts.map((part) => new PartTotal(part));
  const names = totals.map((_, index) => `p${index}`);
  for await (const [values] of evaluate(batches, names)) {
    for (const [index, total] of totals.entries()) total.add(values[names[index]]);
  }
  const finish = await bundle.inlineGraph(scoring.finish);
  const inputs = totals.map((total) => total.asInput());
  const results = await finish.run(named("p", inputs));
  const figure = (/** @type {string} */ name) => (name in results ? Number(results[name].data[0]) : null);
  const count = figure("count") ?? sum(batches.map((rows) => rows.length));
  const crossEntropy = figure("cross_entropy");
  // The coordinator gets the parts themselves if it can combine them with other devices' parts.
  const parts = scoring.is_poolable ? totals.map((total) => total.asNumber()) : null;
  return {
    count,
    correct: figure("correct") ?? 0,
    loss: finite(Number(results.loss.data[0])),
    cross_entropy: count && crossEntropy !== null ? finite(crossEntropy / count) : null,
    from_parts: true,
    parts: parts?.every(Number.isFinite) ? parts : null,
  };
}

/**
 * Score with a bundle of format 1, whose graph gives only each batch's loss. The mean of these scores is exact for
 * plain cross-entropy, or if all the rows fit in one batch.
 *
 * @param {Manifest} manifest @param {Rows} data @param {Evaluate} evaluate @param {number} budgetBytes
 */
async function scoreEachBatch(manifest, data, evaluate, budgetBytes) {
  const { labels } = manifest;
  const rows = range(0, data.size);
  const isOneBatch = !labels?.is_cross_entropy && manifest.train_bytes.sgd.per_example * data.size <= budgetBytes;
  const batches = isOneBatch ? [rows] : planBatches(manifest, data, rows, false, budgetBytes);
  /** @type {Score[]} */
  const scores = [];
  for await (const [{ loss, predicted }, target] of evaluate(batches, labels ? ["loss", "predicted"] : ["loss"])) {
    let [count, correct] = [labels ? 0 : target.shape[0], 0];
    for (let at = 0; labels && at < target.data.length; at++) {
      const label = Number(target.data[at]);
      if (isIgnored(labels, label)) continue;
      count += 1;
      // For a yes-or-no score, the graph predicts true or false.
      if (Number(predicted.data[at]) === (labels.threshold === null ? label : Number(label > 0.5))) correct += 1;
    }
    const mean = finite(Number(loss.data[0]));
    scores.push({ count, correct, loss: mean, cross_entropy: null, from_parts: false, parts: null });
  }
  return scores;
}

/** Merge the scores of separate rows: add up the counts, and take means of the losses by count. @param {Score[]} scores @param {boolean} isFromParts @returns {Score} */
function averaged(scores, isFromParts) {
  const counted = scores.filter((each) => each.count);
  const count = sum(counted.map((each) => each.count));
  const mean = (/** @type {"loss" | "cross_entropy"} */ name) =>
    finite(sum(counted.map((each) => (each[name] ?? Number.NaN) * each.count)) / count);
  return {
    count,
    correct: sum(scores.map((each) => each.correct)),
    loss: mean("loss"),
    cross_entropy: mean("cross_entropy"),
    from_parts: isFromParts,
    parts: null,
  };
}
