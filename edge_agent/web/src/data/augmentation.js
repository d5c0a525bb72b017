/**
 * Random flips and crops of the pictures in a training batch: `local.flip` and `local.crop`.
 *
 * They work on the model's input, so they apply alike to photos and to arrays.
 */

import { sizeOf, zeros } from "../arrays.js";
import { DeclinedError } from "./errors.js";
import { copyInto, range, roundToEven, rowOf } from "./numbers.js";
import { stridesOf } from "./photos/normalising.js";

/** @import { NdArray } from "../arrays.js" */
/** @import { Images, Manifest } from "../manifest.js" */
/** @import { Recipe } from "../protocol/types.js" */
/** @typedef {[top: number, left: number, side: number]} Window A part of a picture, in shares of its sides. */

/** Return whether the input is also the target, as for an autoencoder. @param {Manifest} manifest */
export function isOwnTarget(manifest) {
  return manifest.target.name === manifest.inputs[0].name;
}

/** Throw `DeclinedError` if the recipe asks for flips or crops that this model's data cannot have.
 * @param {Manifest} manifest @param {Recipe} local */
export function checkAugmentation(manifest, local) {
  if (!local.flip && !local.crop) return;
  const key = local.flip ? "local.flip" : "local.crop";
  const message = "The task asks for flips or crops that do not suit its model. Its operator must change that.";
  if (!manifest.images) {
    const detail = `${key} needs a model whose only input is a picture; drop it, or export the model again`;
    throw new DeclinedError(message, detail);
  }
  const { shape } = manifest.target;
  const isOnePerClass = !manifest.labels && shape.length === 1 && shape[0] === manifest.class_names.length;
  if (sizeOf(shape) !== 1 && !isOnePerClass && !isOwnTarget(manifest)) {
    const detail =
      `${key} would move the picture but not its target of shape (${shape.join(", ")}); drop it or, if the target ` +
      "has a value for each class, export the model with --classes";
    throw new DeclinedError(message, detail);
  }
}

/** Return which of a batch's pictures to mirror. @param {number} count @param {Recipe} local
 * @param {() => number} random Gives numbers from 0 to 1. */
export function drawFlips(count, local, random) {
  return Array.from({ length: count }, () => Boolean(local.flip) && random() < 0.5);
}

/** Return for each picture a window that lacks up to `local.crop` of its area, or null if there are no crops.
 * @param {number} count @param {Recipe} local @param {() => number} random @returns {Window[] | null} */
export function drawWindows(count, local, random) {
  const { crop } = local;
  if (!crop) return null;
  const sides = Array.from({ length: count }, () => Math.sqrt(1 - crop * random()));
  return sides.map((side) => [random() * (1 - side), random() * (1 - side), side]);
}

/** For each pixel along an axis, return the two that it lies between when a `share` is stretched to the full length.
 * @param {number} length @param {number} stride @param {number} start @param {number} share */
function neighbours(length, stride, start, share) {
  return range(0, length).map((at) => {
    const place = Math.min(Math.max(start * length + (at + 0.5) * share - 0.5, 0), length - 1);
    const before = Math.floor(place);
    return { before: before * stride, after: Math.min(before + 1, length - 1) * stride, weight: place - before };
  });
}

/** Write into `result` the `window` of a picture, stretched to its full size by linear interpolation.
 * @param {Float64Array} picture @param {Images} images @param {Window} window @param {Float64Array} result */
function crop(picture, images, [top, left, side], result) {
  const strides = stridesOf(images);
  const rows = neighbours(images.height, strides.down, top, side);
  const columns = neighbours(images.width, strides.across, left, side);
  for (let channel = 0; channel < images.mean.length; channel++) {
    const plane = channel * strides.channel;
    for (let y = 0; y < rows.length; y++) {
      const [above, below, down] = [plane + rows[y].before, plane + rows[y].after, rows[y].weight];
      for (let x = 0; x < columns.length; x++) {
        const { before, after, weight } = columns[x];
        const first = picture[above + before] + down * (picture[below + before] - picture[above + before]);
        const second = picture[above + after] + down * (picture[below + after] - picture[above + after]);
        result[plane + y * strides.down + x * strides.across] = first + weight * (second - first);
      }
    }
  }
}

/** Swap a picture's left and right, in place. @param {NdArray["data"]} picture @param {Images} images */
function mirror(picture, images) {
  const strides = stridesOf(images);
  for (let channel = 0; channel < images.mean.length; channel++) {
    for (let y = 0; y < images.height; y++) {
      let left = channel * strides.channel + y * strides.down;
      let right = left + (images.width - 1) * strides.across;
      for (; left < right; left += strides.across, right -= strides.across) {
        const value = picture[left];
        picture[left] = picture[right];
        picture[right] = value;
      }
    }
  }
}

/** Return the batch with its pictures cropped, and then flipped. `batch` itself is not changed.
 * @param {NdArray[]} batch @param {Manifest} manifest @param {boolean[]} flips @param {Window[] | null} windows */
export function augment(batch, manifest, flips, windows = null) {
  const { images } = manifest;
  if (!images || (!windows && !flips.includes(true))) return batch;
  const [pictures, target] = batch;
  const changed = zeros(pictures.dtype, pictures.shape);
  const perPicture = windows ? sizeOf(pictures.shape.slice(1)) : 0;
  const [whole, cropped] = [new Float64Array(perPicture), new Float64Array(perPicture)];
  for (const [row, isFlipped] of flips.entries()) {
    const picture = rowOf(changed, row);
    if (windows) {
      copyInto(whole, rowOf(pictures, row));
      crop(whole, images, windows[row], cropped);
      copyInto(picture, pictures.dtype.startsWith("float") ? cropped : cropped.map(roundToEven));
    } else {
      copyInto(picture, rowOf(pictures, row));
    }
    if (isFlipped) mirror(picture, images);
  }
  return [changed, isOwnTarget(manifest) ? changed : target];
}
