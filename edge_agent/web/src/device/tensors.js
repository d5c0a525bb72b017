/**
 * The tensors that a session leaves: its delta until that is sent, the residual of error feedback, and local tensors.
 *
 * @import { Manifest } from "../manifest.js"
 * @import { Assign, BlobRef, Bytes } from "../protocol/types.js"
 * @import { Store } from "./store.js"
 */

import { refOf } from "../protocol/blobs.js";

const MAX_RUNS = 20; // beyond this, the local tensors of the run that trained longest ago are deleted

export class Tensors {
  #store;

  /** @param {Store} store */
  constructor(store) {
    this.#store = store;
  }

  /** Return the stored delta if it is the one with this hash, or else null. @param {BlobRef} ref */
  async readDelta(ref) {
    const delta = await this.#bytes("delta").catch(() => null);
    return delta && (await refOf(delta)).sha256 === ref.sha256 ? delta : null;
  }

  /** Store a delta in one write, as a reload cuts off any that are still queued. @param {Bytes} delta */
  keepDelta(delta) {
    return this.#store.put("delta", delta);
  }

  forgetDelta() {
    return this.#store.delete("delta");
  }

  /** Return the residual that a session is to add to its delta, or null. @param {Assign} assign */
  async readResidual({ residual_of }) {
    return residual_of ? this.#bytes(residualKey(residual_of)) : null;
  }

  /**
   * Keep a session's residual, if it has one, and the one that it used: the next session names that one again if this
   * one's delta does not arrive. Delete the rest.
   *
   * @param {Assign} assign @param {Bytes | null} residual
   */
  async keepResidual({ session, residual_of }, residual) {
    const kept = [residualKey(session), residualKey(residual_of ?? "")];
    const written = residual && this.#store.put(residualKey(session), residual);
    for (const key of await this.#store.keys("residual/")) if (!kept.includes(key)) this.#store.delete(key);
    await written;
  }

  /**
   * Return a run's local tensors, or null.
   *
   * @param {string} run @param {Manifest} manifest @param {number[]} positions
   */
  async readLocal(run, manifest, positions) {
    return positions.length > 0 ? this.#bytes(localKey(run, manifest, positions)) : null;
  }

  /** @param {string} run @param {Manifest} manifest @param {number[]} positions @param {Bytes} tensors */
  async keepLocal(run, manifest, positions, tensors) {
    const key = localKey(run, manifest, positions);
    const written = this.#store.put(key, tensors);
    const earlier = /** @type {string[] | undefined} */ (await this.#store.get("local-order")) ?? [];
    const newestFirst = [key, ...earlier.filter((other) => other !== key)];
    for (const old of newestFirst.splice(MAX_RUNS)) this.#store.delete(old);
    await Promise.all([written, this.#store.put("local-order", newestFirst)]);
  }

  /** @param {string} key */
  async #bytes(key) {
    return /** @type {Bytes | undefined} */ (await this.#store.get(key)) ?? null;
  }
}

// Each key ends in a slash, so that none is the start of another, which `Store.delete` would take with it.

/** @param {string} session */
function residualKey(session) {
  return `residual/${session}/`;
}

/**
 * Until its first version, a run may start again under the same name with another model, so the key names that too.
 *
 * @param {string} run @param {Manifest} manifest @param {number[]} positions
 */
function localKey(run, { files }, positions) {
  return `local/${run}/${files["weights.bin"].sha256}/${files["frozen.bin"].sha256}/${positions}/`;
}
