/**
 * Keeps the output of a frozen prefix for each row, under the hash of the row's content.
 *
 * When it is full it takes no more. Rows come in a new random order each time, so evicting some would gain nothing.
 */

import { range } from "../data/numbers.js";

/** @import {Dataset} from "../data/types.js" */

const ENTRY_BYTES = 300; // a key, and the objects around a value
const FLIPPED = " flipped";

/** Return the key of a row's mirror image. @param {string} key */
export function flippedKey(key) {
  return key + FLIPPED;
}

export class FeatureCache {
  /** @type {Map<string, Uint8Array>} */ #entries = new Map();
  #fingerprint = "";
  #limitBytes = 0;

  /** Drop the features of rows that are no longer in the data, and set the limit. @param {Dataset} data @param {number} limitBytes */
  async prepare(data, limitBytes) {
    this.#limitBytes = limitBytes;
    if (this.#entries.size && data.fingerprint !== this.#fingerprint) {
      const present = new Set((await data.keys(range(0, data.size))).flatMap((key) => [key, flippedKey(key)]));
      for (const key of this.#entries.keys()) {
        if (!present.has(key)) this.#entries.delete(key);
      }
    }
    this.#fingerprint = data.fingerprint;
  }

  /** @param {string} key */
  get(key) {
    return this.#entries.get(key);
  }

  /** Keep a row's features if there is room. Every row's are of one size. @param {string} key @param {Uint8Array} features */
  put(key, features) {
    if ((this.#entries.size + 1) * (features.length + ENTRY_BYTES) <= this.#limitBytes)
      this.#entries.set(key, features);
  }
}
