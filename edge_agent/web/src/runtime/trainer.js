/** Runs a bundle's training graph, which outputs `loss` and the new values as `next_w0`, `next_m0` and so on. */

import { zeros } from "../arrays.js";
import { named } from "./graph.js";

/**
 * @typedef {import("../arrays.js").NdArray} NdArray
 * @typedef {import("../manifest.js").SgdSettings} SgdSettings
 */

const MIN_MOMENTUM = 1e-12; // stands in for a momentum of 0 wherever momentum is a divisor, as it does in the graph
// With these settings and no momentum so far, the next momentum is exactly the negative gradient.
const GRADIENT_ONLY = { lr: 1, momentum: 0, weight_decay: 0, proximal_mu: 0 };

/** @param {number} value @returns {NdArray} */
function scalar(value) {
  return { dtype: "float32", shape: [], data: Float32Array.of(value) };
}

/**
 * Return the scalar inputs of a training graph. FedProx's gradient is mu * (w - w0) for the received weights w0. Its
 * first half is weight decay, and is added here. The constant half enters through the momentum.
 * @param {SgdSettings} local
 */
function hyperparameters({ lr, momentum, weight_decay, proximal_mu }) {
  return { lr: scalar(lr), momentum: scalar(momentum), weight_decay: scalar(weight_decay + proximal_mu) };
}

export class Trainer {
  #graph;
  #manifest;
  #frozen;
  /** @type {Record<string, NdArray>} */ #state = {};
  /** @type {readonly NdArray[]} */ #received = [];
  #local = GRADIENT_ONLY;

  /**
   * @param {import("./graph.js").Graph} graph @param {import("../manifest.js").Manifest} manifest
   * @param {readonly (NdArray | null)[]} frozen @param {string} label
   */
  constructor(graph, manifest, frozen, label) {
    this.#graph = graph;
    this.#manifest = manifest;
    this.#frozen = named("f", frozen);
    /** The runtime and backend that run the step: "web/wasm" or "web/webgpu". */
    this.label = label;
  }

  /**
   * Begin a session of SGD from `weights`, which are never written to and must not change meanwhile.
   * @param {readonly NdArray[]} weights @param {SgdSettings} local
   */
  async start(weights, local) {
    this.#state = { ...named("w", weights), ...this.#noMomentum() };
    this.#received = weights;
    this.#local = local;
  }

  /** Take one step, and return its loss. @param {readonly NdArray[]} batch The inputs, target and random inputs. */
  async step(batch) {
    if (this.#local.proximal_mu) this.#addProximalPull();
    const feeds = { ...this.#frozen, ...this.#state, ...hyperparameters(this.#local), ...named("d", batch) };
    const results = await this.#graph.run(feeds);
    for (const name of Object.keys(this.#state)) this.#state[name] = results[`next_${name}`];
    return Number(results.loss.data[0]);
  }

  /** Return a copy of the current weights. @returns {Promise<NdArray[]>} */
  async weights() {
    return this.#received.map((_, index) => {
      const array = this.#state[`w${index}`];
      return { ...array, data: array.data.slice() };
    });
  }

  /**
   * Return the loss at `weights`, each parameter's negative gradient, and the buffers' new values, for an optimiser
   * outside the graph. It needs the "momentum" graph, and no `start`.
   * @param {readonly NdArray[]} weights @param {readonly NdArray[]} batch
   */
  async descents(weights, batch) {
    const { parameters, buffers } = this.#manifest;
    const state = { ...named("w", weights), ...this.#noMomentum() };
    const results = await this.#graph.run({
      ...this.#frozen,
      ...state,
      ...hyperparameters(GRADIENT_ONLY),
      ...named("d", batch),
    });
    return {
      loss: Number(results.loss.data[0]),
      descents: parameters.map((_, index) => results[`next_m${index}`]),
      buffers: buffers.map((_, index) => results[`next_w${parameters.length + index}`]),
    };
  }

  async close() {
    await this.#graph.close();
  }

  #noMomentum() {
    const momenta = this.#manifest.parameters.map(({ dtype, shape }, index) =>
      this.#graph.outputs.includes(`next_m${index}`) ? zeros(dtype, shape) : null,
    );
    return named("m", momenta);
  }

  /** Add lr * mu * w0 to each momentum, divided by the factor by which the step is about to multiply it. */
  #addProximalPull() {
    const { lr, proximal_mu, momentum } = this.#local;
    const factor = Math.fround((lr * proximal_mu) / Math.max(momentum, MIN_MOMENTUM));
    for (const index of this.#manifest.parameters.keys()) {
      const values = /** @type {Float32Array} */ (this.#state[`m${index}`].data);
      const received = /** @type {Float32Array} */ (this.#received[index].data);
      for (let at = 0; at < values.length; at++) values[at] += Math.fround(received[at] * factor);
    }
  }
}
