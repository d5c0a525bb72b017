/**
 * Serves photos in batches.
 *
 * Photos are decoded one at a time, and only their resized bytes are kept: 147 KiB each at 224 x 224. They are kept
 * under the hash of their file, so that a later session decodes only those that are new.
 */

import { sizeOf, zeros } from "../../arrays.js";
import { isOwnTarget } from "../augmentation.js";
import { checkSize, hashOf } from "../bytes.js";
import { classCount, classNumbers } from "../classes.js";
import { DataError, misfit } from "../errors.js";
import { copyInto, range } from "../numbers.js";
import { readPhoto, UnreadableError, withPicture } from "./decoding.js";
import { normaliser } from "./normalising.js";
import { fitted } from "./resampling.js";

/** @import { Images, Manifest } from "../../manifest.js" */
/** @import { PhotoExamples } from "../examples.js" */
/** @import { Checkpoint, Dataset, Skipped } from "../types.js" */

/** Return how the model wants its pictures, or throw `DataError` if it takes none. @param {Manifest} manifest */
function imagesOf(manifest) {
  if (!manifest.images) throw misfit("the model takes no photos", "Use an .npz file");
  return manifest.images;
}

/** @param {Uint8Array<ArrayBuffer>} content @param {Images} images */
function decode(content, images) {
  return withPicture(content, (picture) => fitted(picture, images));
}

/** Return each photo's class, or null if the model needs none. @param {PhotoExamples} examples
 * @param {Manifest} manifest */
function classesOf({ photos, labels }, manifest) {
  if (isOwnTarget(manifest)) return null;
  const count = Array.isArray(labels) ? labels.filter((label) => (label ?? "") !== "").length : 0;
  if (!labels || count !== photos.length || count !== labels.length) {
    throw misfit(`it has ${photos.length} photos, but ${count} labels`, "Give each photo one label");
  }
  const [classes, { shape, dtype }] = [classNumbers(labels, manifest), manifest.target];
  const takesOneHot = shape.length === 1 && shape[0] === classCount(manifest) && dtype.startsWith("float");
  if (sizeOf(shape) > 1 && !takesOneHot) {
    throw misfit(`a photo has one class, but the target has the shape (${shape.join(", ")})`, "Use an .npz file");
  }
  return classes;
}

/** Return the target for photos of these classes: their numbers, or one-hot rows.
 * @param {number[]} classes @param {Manifest} manifest */
function targetOf(classes, { target }) {
  const batch = zeros(target.dtype, [classes.length, ...target.shape]);
  const places = range(0, sizeOf(target.shape));
  const oneHot = (/** @type {number} */ number) => places.map((place) => (place === number ? 1 : 0));
  copyInto(batch.data, places.length > 1 ? classes.flatMap(oneHot) : classes);
  return batch;
}

/** Return a fixed number from 0 to 1 for a file: the first eight bytes of its hash, little-endian. @param {string} key */
function drawOf(key) {
  const bytes = range(0, 8).map((at) => key.slice(2 * at, 2 * at + 2));
  return Number(`0x${bytes.reverse().join("")}`) / 2 ** 64;
}

/** The resized photos of the latest examples. */
export class PhotoStore {
  /** @type {Map<string, Uint8Array>} */
  #pixels = new Map();
  #madeFor = "";

  /**
   * Return photos as rows, and a `stamp` that changes whenever they do. Those that cannot be read are `skipped`.
   * @param {PhotoExamples} examples @param {Manifest} manifest @param {Checkpoint} checkpoint
   * @returns {Promise<Omit<Dataset, "fingerprint"> & {stamp: string}>}
   */
  async rows(examples, manifest, checkpoint) {
    const images = imagesOf(manifest);
    checkSize(examples.photos.length * images.height * images.width * images.mean.length, "Use fewer photos");
    const classes = classesOf(examples, manifest);
    const { photos, skipped } = await this.#decodeNew(examples.photos, images, checkpoint);
    if (skipped.length && !photos.length) throw new DataError(`No photo can be read. ${skipped[0].cause}`);

    const normalise = normaliser(images, manifest.inputs[0]);
    const inputs = (/** @type {ArrayLike<number>} */ rows) => normalise(Array.from(rows, (row) => photos[row].pixels));
    const targets = (/** @type {ArrayLike<number>} */ rows) => {
      if (!classes) return inputs(rows);
      const numbers = Array.from(rows, (row) => classes[photos[row].index]);
      return targetOf(numbers, manifest);
    };
    return {
      size: photos.length,
      take(rows) {
        const input = inputs(rows);
        return [input, classes ? targets(rows) : input];
      },
      targets,
      keys: async (rows) => Array.from(rows, (row) => photos[row].key),
      draws: photos.map(({ key }) => drawOf(key)),
      skipped,
      stamp: photos.map(({ key, index }) => `${key}:${classes?.[index]}`).join(),
    };
  }

  /** Return the readable photos, and forget all others. What is decoded stays if `checkpoint` gives up.
   * @param {Blob[]} files @param {Images} images @param {Checkpoint} checkpoint */
  async #decodeNew(files, images, checkpoint) {
    if (this.#madeFor !== JSON.stringify(images)) this.#pixels.clear();
    this.#madeFor = JSON.stringify(images);
    const photos = [];
    /** @type {Skipped[]} */
    const skipped = [];
    for (const [index, file] of files.entries()) {
      await checkpoint();
      try {
        const content = await readPhoto(file);
        const key = await hashOf(content);
        const pixels = this.#pixels.get(key) ?? (await decode(content, images));
        this.#pixels.set(key, pixels);
        photos.push({ index, key, pixels });
      } catch (error) {
        if (!(error instanceof UnreadableError)) throw error;
        skipped.push({ index, cause: error.message });
      }
    }
    this.#pixels = new Map(photos.map(({ key, pixels }) => [key, pixels]));
    return { photos, skipped };
  }
}

/** Return photos to predict on. Each is decoded when a batch needs it. @param {Blob[]} files @param {Manifest} manifest */
export function photoInputs(files, manifest) {
  const images = imagesOf(manifest);
  const normalise = normaliser(images, manifest.inputs[0]);
  async function take(/** @type {number[]} */ rows) {
    const pictures = [];
    for (const row of rows) {
      try {
        pictures.push(await decode(await readPhoto(files[row]), images));
      } catch (error) {
        const needsNumber = error instanceof UnreadableError && files.length > 1;
        throw needsNumber ? new DataError(`Photo ${row + 1}: ${error.message}`) : error;
      }
    }
    return [normalise(pictures)];
  }
  return { size: files.length, take };
}
