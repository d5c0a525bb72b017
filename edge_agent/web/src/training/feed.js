/**
 * Turns a device's rows into what its graphs read: flipped and cropped, and taken through the frozen prefix.
 *
 * A frozen prefix gives a row the same *features* every time. So they are computed when a batch first needs them, and
 * from then on only the model's suffix runs. No two crops are the same, so cropped rows are never cached.
 */

import { zeros } from "../arrays.js";
import { augment, checkAugmentation, drawFlips, drawWindows, isOwnTarget } from "../data/index.js";
import { named } from "../runtime/index.js";
import { flippedKey } from "./feature_cache.js";
import { prefixRowsAtOnce } from "./memory.js";
import { Random } from "./random.js";
import { byteView, pack, rowsOf } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Checkpoint, Rows} from "../data/types.js"
 * @import {Prefix} from "../manifest.js"
 * @import {Recipe} from "../protocol/types.js"
 * @import {Bundle} from "./bundle.js"
 */

/**
 * @typedef {(rows: Int32Array | number[]) => Promise<NdArray[]>} Take Returns a batch: the graphs' inputs, then the target.
 * @typedef {{flips: ReturnType<typeof drawFlips>, windows: ReturnType<typeof drawWindows>}} Changes
 */

const AUGMENTATION_STREAM = 2; // keeps these random numbers apart from those of training, which has the same seed

export class Feed {
  /** The rows that have gone through the prefix. */
  computedRows = 0;
  #bundle;
  #checkpoint;

  /** @param {Bundle} bundle @param {Checkpoint} checkpoint */
  constructor(bundle, checkpoint) {
    this.#bundle = bundle;
    this.#checkpoint = checkpoint;
  }

  /** Return the batches of `data`, never flipped or cropped. @param {Rows} data @returns {Take} */
  forScoring(data) {
    return (rows) => this.#take(data, rows, { flips: Array.from(rows, () => false), windows: null });
  }

  /** Return the batches of `data`, with the recipe's flips and crops. @param {Rows} data @param {Recipe} recipe @param {number} seed @returns {Take} */
  forTraining(data, recipe, seed) {
    checkAugmentation(this.#bundle.manifest, recipe);
    const random = new Random([seed, AUGMENTATION_STREAM]);
    const uniform = () => random.uniform();
    return (rows) => {
      const flips = drawFlips(rows.length, recipe, uniform);
      return this.#take(data, rows, { flips, windows: drawWindows(rows.length, recipe, uniform) });
    };
  }

  /** @param {Rows} data @param {Int32Array | number[]} rows @param {Changes} changes */
  async #take(data, rows, changes) {
    const { manifest } = this.#bundle;
    const changed = () => augment(data.take(rows), manifest, changes.flips, changes.windows);
    if (!manifest.prefix) return changed();
    const features = await this.#features(manifest.prefix, data, rows, changes);
    return [...features, isOwnTarget(manifest) ? changed()[manifest.inputs.length] : data.targets(rows)];
  }

  /** @param {Prefix} prefix @param {Rows} data @param {Int32Array | number[]} rows @param {Changes} changes */
  async #features(prefix, data, rows, { flips, windows }) {
    const { manifest, features: cache } = this.#bundle;
    const batch = prefix.features.map(({ dtype, shape }) => zeros(dtype, [rows.length, ...shape]));
    const keys = windows ? null : (await data.keys(rows)).map((key, at) => (flips[at] ? flippedKey(key) : key));
    const missing = [];
    for (const at of rows.keys()) {
      const cached = keys && cache.get(keys[at]);
      if (cached) setRow(batch, at, cached);
      else missing.push(at);
    }
    while (missing.length) {
      await this.#checkpoint();
      const part = missing.splice(0, prefixRowsAtOnce(prefix.working_bytes));
      /** @type {<T>(items: ArrayLike<T>) => T[]} */
      const pick = (items) => part.map((at) => items[at]);
      const inputs = augment(data.take(pick(rows)), manifest, pick(flips), windows && pick(windows));
      const graph = await this.#bundle.prefix();
      const outputs = await graph.run(named("d", inputs));
      this.computedRows += part.length;
      part.forEach((at, row) => {
        const computed = pack(graph.outputs.map((name) => rowsOf(outputs[name], row, row + 1)));
        setRow(batch, at, computed);
        if (keys) cache.put(keys[at], computed);
      });
    }
    return batch;
  }
}

/** Copy one row's features, which lie end to end in `bytes`, into a batch. @param {NdArray[]} batch @param {number} at @param {Uint8Array} bytes */
function setRow(batch, at, bytes) {
  let start = 0;
  for (const array of batch) {
    const row = byteView(rowsOf(array, at, at + 1));
    row.set(bytes.subarray(start, start + row.length));
    start += row.length;
  }
}
