/** Loads an app's examples for training or prediction, and keeps them from one session to the next. */

import { arrayRows } from "./array_rows.js";
import { hashOf } from "./bytes.js";
import { misfit } from "./errors.js";
import { arePhotos, openArrays } from "./examples.js";
import { PhotoStore, photoInputs } from "./photos/rows.js";

/** @import { NdArray } from "../arrays.js" */
/** @import { Manifest } from "../manifest.js" */
/** @import { Checkpoint, Dataset, Examples } from "./types.js" */

/** Return a text with all that a manifest says of the data. @param {Manifest} manifest */
function demandsOf({ inputs, target, labels, images, class_names, min_length }) {
  return JSON.stringify([inputs, target, labels, images, class_names, min_length]);
}

/** Keeps the latest dataset, so that a file is parsed and a photo is decoded only once while they stay the same. */
export class DataLoader {
  /** @type {Dataset | null} */
  #arrays = null;
  #photos = new PhotoStore();

  /**
   * Return the examples as rows. Throw `DataError` unless every value suits the model.
   * @param {Examples} examples @param {Manifest} manifest @param {Checkpoint} checkpoint @returns {Promise<Dataset>}
   */
  async load(examples, manifest, checkpoint = async () => {}) {
    const data = await this.#read(examples, manifest, checkpoint).catch((error) => {
      this.#arrays = null;
      throw error;
    });
    if (data.size < manifest.min_batch) {
      throw misfit(`it has ${data.size} examples, and the model needs ${manifest.min_batch} or more`, "Add more");
    }
    return data;
  }

  /** @param {Examples} examples @param {Manifest} manifest @param {Checkpoint} checkpoint @returns {Promise<Dataset>} */
  async #read(examples, manifest, checkpoint) {
    if (arePhotos(examples)) {
      this.#arrays = null;
      const { stamp, ...rows } = await this.#photos.rows(examples, manifest, checkpoint);
      return { ...rows, fingerprint: await hashOf(demandsOf(manifest) + stamp) };
    }
    const { arrays, stamp } = await openArrays(examples);
    const fingerprint = await hashOf(demandsOf(manifest) + (await stamp()));
    if (this.#arrays?.fingerprint === fingerprint) return this.#arrays;
    // Free the old data first, so that two datasets are never in memory together.
    this.#arrays = null;
    this.#photos = new PhotoStore();
    this.#arrays = { ...(await arrayRows(arrays, manifest)), fingerprint, skipped: [] };
    return this.#arrays;
  }
}

/**
 * Return the rows to predict on. Their batches hold only the model's inputs: labels are not needed, and are ignored.
 * Photos are decoded when a batch needs them, and one that cannot be read throws `DataError` then.
 * @param {Examples} examples @param {Manifest} manifest
 * @returns {Promise<{size: number, take: (rows: number[]) => Promise<NdArray[]>}>}
 */
export async function loadInputs(examples, manifest) {
  if (arePhotos(examples)) return photoInputs(examples.photos, manifest);
  // Read them as for a model that needs no labels, whose target is its first input.
  const unlabelled = { ...manifest, target: manifest.inputs[0], labels: null };
  const data = await arrayRows((await openArrays(examples)).arrays, unlabelled);
  return { size: data.size, take: async (rows) => data.take(rows).slice(0, -1) };
}
