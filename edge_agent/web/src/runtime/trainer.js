/** Runs a bundle's training graph, which outputs `loss` and the new values as `next_w0`, `next_m0` and so on. */

import { zeros } from "../arrays.js";
import { weightsOf } from "../manifest.js";
import { named } from "./graph.js";
import { releaseAll, Value } from "./value.js";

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

/**
 * Holds a model's weights and momentum inside ONNX Runtime, where each step's outputs become the next one's inputs. So
 * a step copies nothing but its batch.
 */
export class Trainer {
  #graph;
  #manifest;
  #frozen;
  /** The current weights and momentum, by the names of the graph's inputs. @type {Record<string, Value>} */
  #state = {};
  /** The inputs that stay the same for a whole session. @type {Record<string, Value>} */
  #constants = {};
  /** @type {readonly NdArray[]} */ #received = [];
  /** The settings of the session that `start` began, if any. @type {SgdSettings | null} */ #local = null;

  /**
   * @param {import("./graph.js").Graph} graph @param {import("../manifest.js").Manifest} manifest
   * @param {readonly (NdArray | null)[]} frozen
   */
  constructor(graph, manifest, frozen) {
    this.#graph = graph;
    this.#manifest = manifest;
    this.#frozen = named("f", frozen);
    /** The runtime and backend that run the step: "web/wasm" or "web/webgpu". */
    this.label = graph.backend.label;
  }

  /**
   * Begin a session of SGD from `weights`, which are never written to. Under FedProx they must not change meanwhile.
   * @param {readonly NdArray[]} weights @param {SgdSettings} local
   */
  async start(weights, local) {
    this.release();
    await this.#hold(this.#state, { ...named("w", weights), ...this.#noMomentum() });
    await this.#hold(this.#constants, hyperparameters(local));
    this.#received = local.proximal_mu ? weights : [];
    this.#local = local;
    this.#addProximalPull(local);
  }

  /** Take one step, and return its loss. @param {readonly NdArray[]} batch The inputs, target and random inputs. */
  async step(batch) {
    const local = this.#started();
    const names = Object.keys(this.#state);
    const { loss, ...next } = await this.#graph.runInPlace(
      { ...this.#frozen, ...this.#constants, ...this.#state, ...named("d", batch) },
      ["loss", ...names.map((name) => `next_${name}`)],
      (name) => name.startsWith("next_w") || (name.startsWith("next_m") && !local.proximal_mu),
    );
    const lossValue = Number(loss.view()[0]);
    loss.release();
    releaseAll(this.#state);
    this.#state = Object.fromEntries(names.map((name) => [name, next[`next_${name}`]]));
    this.#addProximalPull(local);
    return lossValue;
  }

  /** Return a copy of the current weights. @returns {Promise<NdArray[]>} */
  async weights() {
    this.#started();
    const values = weightsOf(this.#manifest).map((_, index) => this.#state[`w${index}`]);
    return Object.values(await this.#graph.read(named("w", values)));
  }

  /**
   * Return the loss at `weights`, each parameter's negative gradient, and the buffers' new values, for an optimiser
   * outside the graph. It needs the "momentum" graph, and ends any session that `start` began.
   * @param {readonly NdArray[]} weights @param {readonly NdArray[]} batch
   */
  async descents(weights, batch) {
    if (this.#local || !this.#constants.lr) {
      this.release();
      await this.#hold(this.#constants, { ...this.#noMomentum(), ...hyperparameters(GRADIENT_ONLY) });
    }
    const { parameters, buffers } = this.#manifest;
    const descentNames = parameters.map((_, index) => `next_m${index}`);
    const bufferNames = buffers.map((_, index) => `next_w${parameters.length + index}`);
    const results = await this.#graph.run(
      { ...this.#frozen, ...this.#constants, ...named("w", weights), ...named("d", batch) },
      ["loss", ...descentNames, ...bufferNames],
    );
    return {
      loss: Number(results.loss.data[0]),
      descents: descentNames.map((name) => results[name]),
      buffers: bufferNames.map((name) => results[name]),
    };
  }

  /** Free the weights and momentum. */
  release() {
    releaseAll(this.#state);
    releaseAll(this.#constants);
    this.#state = {};
    this.#constants = {};
    this.#received = [];
    this.#local = null;
  }

  #started() {
    if (!this.#local) throw new Error("the trainer has not been started");
    return this.#local;
  }

  /** Copy arrays into ONNX Runtime. @param {Record<string, Value>} values @param {Record<string, NdArray>} arrays */
  #hold(values, arrays) {
    const { backend } = this.#graph;
    return backend.attempt(async () => {
      for (const [name, array] of Object.entries(arrays)) values[name] = Value.of(backend, array);
    });
  }

  #noMomentum() {
    const momenta = this.#manifest.parameters.map(({ dtype, shape }, index) =>
      this.#graph.outputs.includes(`next_m${index}`) ? zeros(dtype, shape) : null,
    );
    return named("m", momenta);
  }

  /**
   * Add lr * mu * w0 to each momentum, divided by the factor by which the next step will multiply it.
   * @param {SgdSettings} local
   */
  #addProximalPull({ lr, proximal_mu, momentum }) {
    if (!proximal_mu) return;
    const factor = Math.fround((lr * proximal_mu) / Math.max(momentum, MIN_MOMENTUM));
    for (const index of this.#manifest.parameters.keys()) {
      const values = /** @type {Float32Array} */ (this.#state[`m${index}`].view());
      const received = /** @type {Float32Array} */ (this.#received[index].data);
      for (let at = 0; at < values.length; at++) values[at] += Math.fround(received[at] * factor);
    }
  }
}
