/**
 * Reads a picture's format and size from its file, and whether the file is complete.
 *
 * Both must be known before decoding: a small file may hold more pixels than a phone has memory for, and Firefox
 * decodes a file that is cut short without an error, leaving the rest of the picture blank.
 */

import { textOf } from "../bytes.js";

/** @typedef {{pixels: number, isComplete: boolean}} Facts `pixels` is 0 if the file does not show it. */
/** @typedef {(bytes: Uint8Array, view: DataView) => Facts} Reader */

/** Return whether `bytes` hold the `marker` anywhere. @param {Uint8Array} bytes @param {string} marker */
function holds(bytes, marker) {
  const [first, ...rest] = Array.from(marker, (character) => character.charCodeAt(0));
  // Search from the end, where a sound file has it.
  for (let at = bytes.lastIndexOf(first); at > 0; at = bytes.lastIndexOf(first, at - 1)) {
    if (rest.every((byte, offset) => bytes[at + 1 + offset] === byte)) return true;
  }
  return false;
}

/** Walk the segments to the frame header, which skips the thumbnail in the EXIF data. @type {Reader} */
function readJpeg(bytes, view) {
  for (let at = 2; ; ) {
    const marker = view.getUint8(at + 1);
    if (view.getUint8(at) !== 0xff || marker === 0xff) {
      at++; // filling between segments
    } else if (marker >> 4 === 0xc && ![0xc4, 0xc8, 0xcc].includes(marker)) {
      const pixels = view.getUint16(at + 5) * view.getUint16(at + 7);
      return { pixels, isComplete: holds(bytes.subarray(at + 8), "\xff\xd9") };
    } else {
      at += 2 + view.getUint16(at + 2);
    }
  }
}

/** @type {Reader} */
function readPng(bytes, view) {
  return { pixels: view.getUint32(16) * view.getUint32(20), isComplete: holds(bytes, "IEND") };
}

/** @type {Reader} */
function readGif(_, view) {
  return { pixels: view.getUint16(6, true) * view.getUint16(8, true), isComplete: true };
}

/** The size is in the first chunk, of which there are three kinds. @type {Reader} */
function readWebp(bytes, view) {
  const side = (/** @type {number} */ at, /** @type {number} */ bits, shift = 0) =>
    (view.getUint32(at, true) >>> shift) & (2 ** bits - 1);
  const [kind, isComplete] = [textOf(bytes.subarray(12, 16)), 8 + view.getUint32(4, true) <= bytes.length];
  if (kind === "VP8X") return { pixels: (side(24, 24) + 1) * (side(27, 24) + 1), isComplete };
  if (kind === "VP8L") return { pixels: (side(21, 14) + 1) * (side(21, 14, 14) + 1), isComplete };
  return { pixels: side(26, 14) * side(26, 14, 16), isComplete };
}

/** HEIC and AVIF state the size of each tile, and of the whole, in `ispe` boxes near the start. @type {Reader} */
function readHeif(bytes, view) {
  const boxes = textOf(bytes.subarray(0, 2 ** 14)).matchAll(/ispe\0\0\0\0/g);
  const sizes = Array.from(boxes, ({ index }) => view.getUint32(index + 8) * view.getUint32(index + 12));
  return { pixels: Math.max(0, ...sizes), isComplete: true };
}

/** @type {Reader} */
function readBmp(bytes, view) {
  const isOldest = view.getUint32(14, true) === 12; // the size of a header that has sides of 16 bits
  const pixels = isOldest
    ? view.getUint16(18, true) * view.getUint16(20, true)
    : view.getInt32(18, true) * view.getInt32(22, true);
  return { pixels: Math.abs(pixels), isComplete: view.getUint32(2, true) <= bytes.length };
}

/** Each format's name, how its files start, and its reader. @type {[string, RegExp, Reader][]} */
const FORMATS = [
  ["JPEG", /^\xff\xd8/, readJpeg],
  ["PNG", /^\x89PNG/, readPng],
  ["WebP", /^RIFF.{4}WEBP/s, readWebp],
  ["GIF", /^GIF8/, readGif],
  ["BMP", /^BM/, readBmp],
  ["AVIF", /^.{4}ftypavi/s, readHeif],
  ["HEIC", /^.{4}ftyp(hei|hev|mif1)/s, readHeif],
  ["TIFF", /^(II\*\0|MM\0\*)/, () => ({ pixels: 0, isComplete: true })],
];

/** Return what a whole file says of its picture, or null if it is in none of the formats.
 * @param {Uint8Array} bytes @returns {(Facts & {format: string}) | null} */
export function factsOf(bytes) {
  const start = textOf(bytes.subarray(0, 16));
  const known = FORMATS.find(([, pattern]) => pattern.test(start));
  if (!known) return null;
  const [format, , read] = known;
  try {
    return { format, ...read(bytes, new DataView(bytes.buffer, bytes.byteOffset, bytes.length)) };
  } catch {
    return { format, pixels: 0, isComplete: false }; // it ends within its header
  }
}
