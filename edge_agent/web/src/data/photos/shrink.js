/** Makes a small copy of a photo for a page to store, without the original's metadata such as its place and time. */

import { letEventsRun } from "../../event_loop.js";
import { newCanvas, readPhoto, withPicture } from "./decoding.js";
import { fitted } from "./resampling.js";

/** @import { Picture } from "./resampling.js" */

const JPEG_QUALITY = 0.95;
/** A panorama's longer side may be this many times the limit of the shorter one. */
const MAX_ASPECT = 8;

/** The call in progress. Calls wait for each other, as a decoded photo takes tens of megabytes.
 * @type {Promise<unknown>} */
let latest = Promise.resolve();

/** Return the picture resized, and cropped to `width` x `height`, on a canvas.
 * @param {Picture} picture @param {number} width @param {number} height @param {number[]} resize */
async function resized(picture, width, height, resize) {
  const pixels = await fitted(picture, {
    width,
    height,
    resize,
    channels: "rgb",
    resample: "bicubic",
    margin_rounding: "down",
  });
  const image = new ImageData(width, height);
  image.data.fill(255);
  for (let from = 0, to = 0; from < pixels.length; from += 3, to += 4) {
    for (let channel = 0; channel < 3; channel++) image.data[to + channel] = pixels[from + channel];
  }
  const context = newCanvas(width, height);
  context.putImageData(image, 0, 0);
  return context;
}

/** Return the same picture, but let the page draw and react before each strip is read.
 * @param {Picture} picture @returns {Picture} */
function pausing(picture) {
  async function read(/** @type {number} */ top, /** @type {number} */ rows) {
    await letEventsRun();
    return picture.read(top, rows);
  }
  return { ...picture, read };
}

/** @param {Picture} picture @param {number} side @param {number} thumbnailSide */
async function copiesOf(picture, side, thumbnailSide) {
  const [shorter, longer] = [Math.min(picture.width, picture.height), Math.max(picture.width, picture.height)];
  const scale = Math.min(side / shorter, (MAX_ASPECT * side) / longer, 1);
  const [width, height] = [picture.width, picture.height].map((length) => Math.max(Math.round(length * scale), 1));
  const copy = await resized(pausing(picture), width, height, [height, width]);
  /** @type {Picture} */
  const small = { width, height, read: async (top, rows) => copy.getImageData(0, top, width, rows).data };
  const thumbnail = await resized(small, thumbnailSide, thumbnailSide, [thumbnailSide]);
  const jpeg = { type: "image/jpeg", quality: JPEG_QUALITY };
  return {
    // A model may see every pixel of a picture that is small already, so that is stored without loss.
    photo: await copy.canvas.convertToBlob(scale < 1 ? jpeg : { type: "image/png" }),
    thumbnail: await thumbnail.canvas.convertToBlob(jpeg),
  };
}

/**
 * Return an upright copy of a photo whose shorter side has at most `side` pixels, and a square thumbnail.
 * Throw `DataError` if the file is no photo that this browser can read.
 * @param {Blob} file @returns {Promise<{photo: Blob, thumbnail: Blob}>}
 */
export function shrinkPhoto(file, { side = 512, thumbnailSide = 160 } = {}) {
  const copies = latest.then(async () =>
    withPicture(await readPhoto(file), (picture) => copiesOf(picture, side, thumbnailSide)),
  );
  latest = copies.catch(() => {});
  return copies;
}
