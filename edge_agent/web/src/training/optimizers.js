/**
 * Local optimisers that run in JavaScript, for what a training graph cannot do: AdamW, gradient clipping, and steps
 * in micro-batches. They follow PyTorch's. A *descent* is a negative gradient, which is what the graphs give.
 */

import { floatsOf, normOf, scale } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Recipe} from "../protocol/types.js"
 */

const BETA1 = 0.9;
const BETA2 = 0.999;
const EPS = 1e-8;
const CLIP_EPSILON = 1e-6; // as in torch.nn.utils.clip_grad_norm_

/** Return how many values the optimiser remembers for each weight. @param {Recipe} recipe */
export function stateArrays(recipe) {
  if (recipe.optimizer === "adamw") return 2;
  return recipe.momentum ? 1 : 0;
}

/** Updates `parameters` in place, for one session. */
export class Optimizer {
  #recipe;
  #parameters;
  #states;
  #received;
  #steps = 0;

  /** @param {Recipe} recipe @param {readonly NdArray[]} parameters */
  constructor(recipe, parameters) {
    this.#recipe = recipe;
    this.#parameters = parameters.map(floatsOf);
    this.#states = this.#parameters.map((values) =>
      Array.from({ length: stateArrays(recipe) }, () => new Float32Array(values.length)),
    );
    this.#received = recipe.proximal_mu ? this.#parameters.map((values) => values.slice()) : [];
  }

  /** Take a step, given each parameter's descent, which is overwritten. @param {readonly NdArray[]} descents */
  step(descents) {
    const recipe = this.#recipe;
    this.#steps += 1;
    // FedProx's term is a part of the loss, so it is clipped with the rest. Weight decay comes after clipping.
    this.#received.forEach((received, index) => {
      const weights = this.#parameters[index];
      const descent = floatsOf(descents[index]);
      for (let at = 0; at < weights.length; at++) descent[at] += (received[at] - weights[at]) * recipe.proximal_mu;
    });
    if (recipe.clip_norm) {
      const factor = Math.min(recipe.clip_norm / (normOf(descents) + CLIP_EPSILON), 1);
      if (factor !== 1) scale(descents, factor);
    }
    const update = recipe.optimizer === "adamw" ? adamw : sgd;
    this.#parameters.forEach((weights, index) => {
      update(weights, floatsOf(descents[index]), this.#states[index], recipe, this.#steps);
    });
  }
}

/** @param {Float32Array} weights @param {Float32Array} descent @param {Float32Array[]} state @param {Recipe} recipe */
function sgd(weights, descent, [velocity], { lr, momentum, weight_decay }) {
  for (let at = 0; at < weights.length; at++) {
    let change = lr * (descent[at] - weight_decay * weights[at]);
    if (velocity) {
      change += momentum * velocity[at];
      velocity[at] = change;
    }
    weights[at] += change;
  }
}

/**
 * Adam with decoupled weight decay (Loshchilov and Hutter, 2019).
 *
 * @param {Float32Array} weights @param {Float32Array} descent @param {Float32Array[]} state @param {Recipe} recipe
 * @param {number} step Counted from 1.
 */
function adamw(weights, descent, [sums, squares], recipe, step) {
  const beta1 = recipe.beta1 ?? BETA1;
  const beta2 = recipe.beta2 ?? BETA2;
  // The state holds decaying sums. These factors turn them into the corrected mean and root mean square.
  const toMean = (1 - beta1) / (1 - beta1 ** step);
  const toRms = Math.sqrt((1 - beta2) / (1 - beta2 ** step));
  const eps = (recipe.eps ?? EPS) / toRms;
  const rate = (recipe.lr * toMean) / toRms;
  const kept = 1 - recipe.lr * recipe.weight_decay;
  for (let at = 0; at < weights.length; at++) {
    sums[at] = beta1 * sums[at] + descent[at];
    squares[at] = beta2 * squares[at] + descent[at] * descent[at];
    weights[at] = kept * weights[at] + (rate * sums[at]) / (Math.sqrt(squares[at]) + eps);
  }
}
