/** The local training loop: it runs the training step on each batch of a session. */

import { hasLabel } from "../data/index.js";
import { lengthOf } from "../manifest.js";
import { batches, filled, fullBatchSize } from "./batches.js";
import { DivergedError } from "./errors.js";
import { drawNoise } from "./noise.js";
import { Random } from "./random.js";
import { areBelow } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Manifest} from "../manifest.js"
 * @import {Recipe} from "../protocol/types.js"
 * @import {Take} from "./feed.js"
 * @import {Stepper} from "./steppers.js"
 */

/**
 * How far training has got. `examples` counts each row once, and `batched` counts it each time that it is in a batch.
 * `loss` is the mean over the steps.
 *
 * @typedef {{examples: number, steps: number, batched: number, loss: number | null}} Work
 */

/** @type {Readonly<Work>} */
export const NO_WORK = { examples: 0, steps: 0, batched: 0, loss: null };
const MAX_LOSS_GROWTH = 100; // the mean loss may be this many times the first step's, or 1 if that is less
const MAX_MAGNITUDE = 1e19; // the square of anything larger overflows float32

/**
 * Train on `size` rows, and yield after each batch so that the caller can report or stop.
 *
 * With `hidesData`, every batch is full and training goes on if it diverges, so that its time shows neither that nor
 * how many rows there are.
 *
 * @param {Stepper} stepper @param {Manifest} manifest @param {{size: number, take: Take}} data
 * @param {{recipe: Recipe, seed: number, hidesData: boolean}} terms
 * @returns {AsyncGenerator<Work, void>}
 */
export async function* train(stepper, manifest, { size, take }, { recipe, seed, hidesData }) {
  const random = new Random(seed);
  const isUsed = new Uint8Array(size);
  const work = { ...NO_WORK };
  let [lossSum, finiteLosses] = [0, 0];
  const order = batches(size, recipe, manifest.min_batch, random);
  let following = order.next().value;
  while (following) {
    const rows = hidesData ? filled(following, fullBatchSize(recipe, manifest.min_batch)) : following;
    following = order.next().value; // the Python agent too shuffles for the next batch before it draws this one's noise
    const batch = await take(rows);
    const noise = drawNoise(manifest.train_noise, rows.length, lengthOf(manifest, batch), random);
    // If the loss ignores every label, there is nothing to learn, and it would likely be NaN.
    if (!manifest.labels || hasLabel(manifest.labels, batch[manifest.inputs.length])) {
      const loss = await stepper.step(batch, noise);
      if (Number.isFinite(loss)) {
        lossSum += loss;
        finiteLosses += 1;
        work.loss = lossSum / finiteLosses;
      } else if (!hidesData && !areBelow(await stepper.weights())) {
        // The loss alone proves nothing: a mean over no labels is NaN, while every gradient is finite.
        throw new DivergedError();
      }
      work.steps += 1;
      work.batched += rows.length;
      for (const row of rows) {
        if (!isUsed[row]) work.examples += 1;
        isUsed[row] = 1;
      }
    }
    yield { ...work };
  }
}

/**
 * Return whether the loss blew up, or a trained value is about to overflow. The coordinator checks shared tensors, but
 * nothing else protects those that stay on the device.
 *
 * @param {readonly NdArray[]} trained @param {number | null} firstLoss @param {number | null} meanLoss
 */
export function hasDiverged(trained, firstLoss, meanLoss) {
  const hasBlownUp =
    firstLoss !== null && meanLoss !== null && meanLoss > MAX_LOSS_GROWTH * Math.max(Math.abs(firstLoss), 1);
  return hasBlownUp || !areBelow(trained, MAX_MAGNITUDE);
}
