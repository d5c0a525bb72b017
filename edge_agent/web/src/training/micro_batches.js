/**
 * Gradient accumulation: takes a step a few rows at a time, for a device that lacks the memory for a whole batch.
 * `docs/protocol.md` says when the result is that of the whole batch.
 *
 * The graph takes a plain SGD step on each micro-batch from the same weights, and the change in the weights gives the
 * gradient. So it works with either training graph.
 */

import { zeros } from "../arrays.js";
import { lengthOf, noiseSize } from "../manifest.js";
import { named } from "../runtime/index.js";
import { evenGroups } from "./batches.js";
import { TooLittleMemoryError } from "./errors.js";
import { wholeNoise } from "./noise.js";
import { Optimizer } from "./optimizers.js";
import { floatsOf, rowsOf } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Checkpoint} from "../data/types.js"
 * @import {Manifest} from "../manifest.js"
 * @import {Recipe} from "../protocol/types.js"
 * @import {Graph, Trainer} from "../runtime/index.js"
 * @import {NoiseValues} from "./noise.js"
 * @import {Stepper} from "./steppers.js"
 */

/**
 * @typedef {{start: number, end: number}} Span The rows of a micro-batch.
 * @typedef {object} Splitting
 * @property {Graph} divisors The graph of the manifest's `accumulation`.
 * @property {[number, number][]} noiseGroups
 * @property {(length: number) => number} mostRows The most rows of a micro-batch that is padded to this length.
 * @property {Checkpoint} checkpoint
 */

// At this rate, the rounding of the weights hides no gradient. Dividing by a power of two rounds nothing.
const GRADIENT_STEP = { lr: 2 ** 20, momentum: 0, weight_decay: 0, proximal_mu: 0 };
const SHARE_TOLERANCE = 1e-5; // for the rounding of divisors, which are sums in float32

function cannotSplit() {
  const cause = "a whole step does not fit into this browser's memory";
  const fix = "lower local.batch_size";
  return new TooLittleMemoryError(`${cause}, and the loss cannot be split on this data; ${fix}`, `${cause}; ${fix}`);
}

/**
 * @param {Trainer} trainer @param {Manifest} manifest @param {NdArray[]} weights @param {Recipe} recipe
 * @param {Splitting} splitting @returns {Stepper}
 */
export function microBatchStepper(trainer, manifest, weights, recipe, { divisors, noiseGroups, mostRows, checkpoint }) {
  const optimizer = new Optimizer(recipe, weights); // a model that can be split has no buffers
  const descents = weights.map(({ dtype, shape }) => zeros(dtype, shape));
  return {
    async step(batch, noise) {
      const [size, length] = [batch[0].shape[0], lengthOf(manifest, batch)];
      const spans = evenGroups(size, mostRows(length));
      const shares = spans.length > 1 ? await sharesOf(divisors, batch, spans) : [1];
      let totalLoss = shares.some(Boolean) ? 0 : Number.NaN;
      for (const [index, span] of spans.entries()) {
        await checkpoint();
        const ownNoise = manifest.train_noise.map((entry, at) => {
          const [count, power] = noiseGroups[at];
          const valuesPerRow = noiseSize(entry, 1, length) - noiseSize(entry, 0, length);
          return valuesPerRow ? noiseOf(noise[at], count * length ** power, size, span) : wholeNoise(noise[at]);
        });
        await trainer.start(weights, GRADIENT_STEP);
        const loss = await trainer.step([...batch.map((array) => rowsOf(array, span.start, span.end)), ...ownNoise]);
        if (shares[index]) {
          totalLoss += shares[index] * loss;
          addChanges(descents, await trainer.weights(), weights, shares[index] / GRADIENT_STEP.lr);
        } else if (Math.abs(loss) === Number.POSITIVE_INFINITY) {
          throw cannotSplit(); // with nothing to count, the loss should be 0 / 0
        }
      }
      optimizer.step(descents);
      for (const descent of descents) floatsOf(descent).fill(0);
      return totalLoss;
    },
    weights: async () => weights,
  };
}

/** Return each micro-batch's share of the batch's divisors. @param {Graph} graph @param {NdArray[]} batch @param {Span[]} spans */
async function sharesOf(graph, batch, spans) {
  const divisorsOf = async (/** @type {NdArray[]} */ arrays) => {
    const results = await graph.run({ ...named("d", arrays), target: arrays[arrays.length - 1] });
    return graph.outputs.map((name) => Number(results[name].data[0]));
  };
  const whole = await divisorsOf(batch);
  const shares = [];
  for (const { start, end } of spans) {
    const divisors = await divisorsOf(batch.map((array) => rowsOf(array, start, end)));
    const [share, ...others] = divisors.map((divisor, at) => (divisor === 0 ? 0 : divisor / whole[at]));
    const isEven = others.every((other) => Math.abs(other - share) <= SHARE_TOLERANCE * Math.abs(share));
    if (!Number.isFinite(share) || !isEven) throw cannotSplit();
    shares.push(share);
  }
  return shares;
}

/**
 * Return the values that a micro-batch's rows have in each of the equal `groups` of a batch of `size` rows.
 *
 * @param {NoiseValues} values @param {number} groups @param {number} size @param {Span} span @returns {NdArray}
 */
function noiseOf(values, groups, size, { start, end }) {
  const width = values.length / groups / size;
  const data = new Float32Array(groups * (end - start) * width);
  for (let group = 0; group < groups; group++) {
    data.set(values.slice((group * size + start) * width, (group * size + end) * width), group * (end - start) * width);
  }
  return { dtype: "float32", shape: [data.length], data };
}

/** Add `factor` x (`after` - `before`) to `totals`. @param {NdArray[]} totals @param {NdArray[]} after @param {NdArray[]} before @param {number} factor */
function addChanges(totals, after, before, factor) {
  totals.map(floatsOf).forEach((total, index) => {
    const [moved, original] = [floatsOf(after[index]), floatsOf(before[index])];
    for (let at = 0; at < total.length; at++) total[at] += (moved[at] - original[at]) * factor;
  });
}
