/** The ways to take a whole batch's step: by the graph's own SGD, or by an optimiser in JavaScript. */

import { wholeNoise } from "./noise.js";
import { Optimizer } from "./optimizers.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Manifest} from "../manifest.js"
 * @import {Recipe} from "../protocol/types.js"
 * @import {Trainer} from "../runtime/index.js"
 * @import {NoiseValues} from "./noise.js"
 */

/**
 * Takes the steps of one session. It owns the weights that it starts from.
 *
 * @typedef {object} Stepper
 * @property {(batch: NdArray[], noise: NoiseValues[]) => Promise<number>} step Takes a step, and returns its loss.
 * @property {() => Promise<NdArray[]>} weights The current weights, which may be overwritten after the last step.
 */

/** @param {Trainer} trainer @param {NdArray[]} weights @param {Recipe} recipe @returns {Promise<Stepper>} */
export async function graphStepper(trainer, weights, recipe) {
  await trainer.start(weights, recipe);
  return {
    step: (batch, noise) => trainer.step([...batch, ...noise.map(wholeNoise)]),
    weights: () => trainer.weights(),
  };
}

/** @param {Trainer} trainer @param {Manifest} manifest @param {NdArray[]} weights @param {Recipe} recipe @returns {Stepper} */
export function optimizerStepper(trainer, manifest, weights, recipe) {
  const parameters = weights.slice(0, manifest.parameters.length);
  const optimizer = new Optimizer(recipe, parameters);
  let current = weights;
  return {
    async step(batch, noise) {
      const { loss, descents, buffers } = await trainer.descents(current, [...batch, ...noise.map(wholeNoise)]);
      optimizer.step(descents);
      current = [...parameters, ...buffers];
      return loss;
    },
    weights: async () => current,
  };
}
