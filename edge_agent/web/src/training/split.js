/** Splits a model's weights into the local tensors, which stay on the device, and the shared ones, which make a delta. */

import { weightsOf } from "../manifest.js";
import { totalBytes, unpack } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Layout} from "./tensors.js"
 */

export class Split {
  #positions;

  /** @param {Layout} whole @param {readonly number[]} positions Those of the local tensors among the weights. */
  constructor(whole, positions) {
    this.#positions = new Set(positions);
    const parameters = this.sharedOf(whole.parameters);
    /** The layout of a delta, in which a local tensor has no place. @type {Layout} */
    this.shared = { parameters, buffers: this.sharedOf(weightsOf(whole)).slice(parameters.length) };
    this.localTensors = this.localOf(weightsOf(whole));
  }

  /** Given one item for each of the weights, return those of the local tensors. @template T @param {readonly T[]} items */
  localOf(items) {
    return items.filter((_, position) => this.#positions.has(position));
  }

  /** Given one item for each of the weights, return those of the shared tensors. @template T @param {readonly T[]} items */
  sharedOf(items) {
    return items.filter((_, position) => !this.#positions.has(position));
  }

  /** Return whether `stored` holds this model's local tensors. @param {Uint8Array | null} stored @returns {stored is Uint8Array} */
  fits(stored) {
    return this.localTensors.length > 0 && stored?.length === totalBytes(this.localTensors);
  }

  /** Return the `weights` with the `stored` local tensors put in, if those fit. @param {NdArray[]} weights @param {Uint8Array | null} stored */
  withLocal(weights, stored) {
    if (!this.fits(stored)) return weights;
    const own = unpack(this.localTensors, stored);
    let next = 0;
    return weights.map((array, position) => (this.#positions.has(position) ? own[next++] : array));
  }
}
