/**
 * Decodes an image file with the browser's own decoders, to the pixels that Pillow gives: upright, white where the
 * file is transparent, and without applying a colour profile.
 */

import { readBytes } from "../bytes.js";
import { DataError } from "../errors.js";
import { factsOf } from "./formats.js";
import { separateTurn } from "./orientation.js";

/** @import { Picture } from "./resampling.js" */

const MAX_FILE_BYTES = 100 * 10 ** 6;
/** A browser decodes a picture whole, into four bytes a pixel. This admits the cameras of 64 megapixels. */
const MAX_PIXELS = 70 * 10 ** 6;
/** Browsers that guard against fingerprinting may change a canvas's pixels by this much, which does no harm. */
const MAX_CANVAS_NOISE = 8;

/** One file is no picture that can be used, while others may be. */
export class UnreadableError extends DataError {}

/** Return the content of an image file. @param {Blob} file */
export async function readPhoto(file) {
  if (file.size > MAX_FILE_BYTES) {
    throw new UnreadableError(`The file is larger than ${MAX_FILE_BYTES / 10 ** 6} MB. Pick a smaller photo.`);
  }
  return readBytes(file).catch((error) => {
    throw new UnreadableError(error.message);
  });
}

/** @param {number} width @param {number} height */
export function newCanvas(width, height) {
  const canvas = typeof OffscreenCanvas === "undefined" ? null : new OffscreenCanvas(width, height);
  const context = canvas?.getContext("2d", { willReadFrequently: true });
  if (!context) throw new DataError("This browser cannot process photos. Update it, or use another one.");
  return context;
}

/** Throw `DataError` if the browser hides a canvas's pixels. Training would otherwise run on white or random ones. */
function checkCanvas() {
  const context = newCanvas(4, 4);
  const drawn = Uint8ClampedArray.from({ length: 64 }, (_, at) => (at % 4 === 3 ? 255 : 4 * at));
  context.putImageData(new ImageData(drawn, 4), 0, 0);
  if (context.getImageData(0, 0, 4, 4).data.some((byte, at) => Math.abs(byte - drawn[at]) > MAX_CANVAS_NOISE)) {
    throw new DataError(
      "This browser's protection against fingerprinting keeps the page from reading photos. " +
        "Turn it off for this site, or use another browser.",
    );
  }
}

/** @param {number} pixels */
function checkPixels(pixels) {
  if (pixels > MAX_PIXELS) {
    throw new UnreadableError(`The photo has more than ${MAX_PIXELS / 10 ** 6} megapixels. Use a smaller copy.`);
  }
}

/** @param {string} format */
function undecodable(format) {
  if (["HEIC", "AVIF", "TIFF"].includes(format)) {
    return new UnreadableError(`This browser cannot read this ${format} photo. Save it as JPEG or PNG.`);
  }
  return new UnreadableError(`The ${format} file is damaged or incomplete. Copy it again, or pick another photo.`);
}

/** Return a bitmap's rows through a small canvas, as iOS allows none the size of a large photo.
 * @param {ImageBitmap} bitmap @param {number[]} turn See `separateTurn`. @returns {Picture} */
function pictureOf(bitmap, [a, b, c, d]) {
  // The far corner shows the turned size, and by how much the picture must move to be on the canvas.
  const [cornerX, cornerY] = [a * bitmap.width + c * bitmap.height, b * bitmap.width + d * bitmap.height];
  const [width, height] = [Math.abs(cornerX), Math.abs(cornerY)];
  const context = newCanvas(width, 1);
  async function read(/** @type {number} */ top, /** @type {number} */ rows) {
    if (context.canvas.height < rows) context.canvas.height = rows;
    context.fillStyle = "white";
    context.fillRect(0, 0, width, rows);
    context.setTransform(a, b, c, d, Math.max(-cornerX, 0), Math.max(-cornerY, 0) - top);
    context.drawImage(bitmap, 0, 0);
    context.resetTransform();
    return context.getImageData(0, 0, width, rows).data;
  }
  return { width, height, read };
}

/**
 * Decode an image file, and return what `use` makes of the picture. Its memory is freed straight after.
 * Throw `UnreadableError` if the file is at fault, and `DataError` if the browser is.
 * @template T @param {Uint8Array<ArrayBuffer>} content @param {(picture: Picture) => Promise<T>} use
 */
export async function withPicture(content, use) {
  checkCanvas();
  const facts = factsOf(content);
  if (!facts) throw new UnreadableError("The file is not a photo. Pick a JPEG, PNG or WebP file.");
  const { format, pixels, isComplete } = facts;
  if (!isComplete) throw undecodable(format);
  checkPixels(pixels);
  const stored = separateTurn(content, format);
  const bitmap = await createImageBitmap(new Blob([stored.content]), { colorSpaceConversion: "none" }).catch(() => {
    throw undecodable(format);
  });
  try {
    checkPixels(bitmap.width * bitmap.height);
    return await use(pictureOf(bitmap, stored.turn));
  } finally {
    bitmap.close();
  }
}
