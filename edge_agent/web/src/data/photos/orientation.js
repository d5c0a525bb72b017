/**
 * Turns PNG and WebP pictures upright by their EXIF data.
 *
 * Every browser does that for a JPEG, but they differ for these two formats. So the file is marked as upright before it
 * is decoded, and the turn is made on the canvas.
 */

import { crc32, textOf } from "../bytes.js";

const ORIENTATION_TAG = 0x0112;
const ENTRY_BYTES = 12;
const UPRIGHT = 1;

/** For each orientation, the matrix [a, b, c, d] that takes a stored pixel (x, y) to (ax + cy, bx + dy). */
const TURNS = new Map([
  [2, [-1, 0, 0, 1]],
  [3, [-1, 0, 0, -1]],
  [4, [1, 0, 0, -1]],
  [5, [0, 1, 1, 0]],
  [6, [0, 1, -1, 0]],
  [7, [0, -1, -1, 0]],
  [8, [0, -1, 1, 0]],
]);
const NO_TURN = [1, 0, 0, 1];

/** @param {Uint8Array} bytes @param {number} at */
function nameAt(bytes, at) {
  return textOf(bytes.subarray(at, at + 4));
}

/** Return the range of the file's EXIF chunk, or null. @param {Uint8Array} bytes @param {DataView} view
 * @param {"PNG" | "WebP"} format */
function findExif(bytes, view, format) {
  const isPng = format === "PNG";
  for (let at = isPng ? 8 : 12; at + 8 <= bytes.length; ) {
    const [name, sizeBytes] = isPng
      ? [nameAt(bytes, at + 4), view.getUint32(at)]
      : [nameAt(bytes, at), view.getUint32(at + 4, true)];
    if (name.toUpperCase() === "EXIF") return { start: at + 8, end: at + 8 + sizeBytes };
    at += 8 + sizeBytes + (isPng ? 4 : sizeBytes % 2); // a PNG chunk ends in a checksum, and a WebP one has an even size
  }
  return null;
}

/** Return where EXIF data keeps the orientation, or null. @param {Uint8Array} bytes @param {DataView} view
 * @param {number} start */
function findOrientation(bytes, view, start) {
  const tiff = nameAt(bytes, start) === "Exif" ? start + 6 : start;
  const isLittleEndian = nameAt(bytes, tiff).startsWith("II");
  const directory = tiff + view.getUint32(tiff + 4, isLittleEndian);
  for (let entry = 0; entry < view.getUint16(directory, isLittleEndian); entry++) {
    const at = directory + 2 + entry * ENTRY_BYTES;
    if (view.getUint16(at, isLittleEndian) === ORIENTATION_TAG) return { at: at + 8, isLittleEndian };
  }
  return null;
}

/** @param {Uint8Array<ArrayBuffer>} bytes @param {"PNG" | "WebP"} format */
function takeTurn(bytes, format) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const exif = findExif(bytes, view, format);
  const place = exif && findOrientation(bytes, view, exif.start);
  const turn = place && TURNS.get(view.getUint16(place.at, place.isLittleEndian));
  if (!turn) return null;
  const content = bytes.slice();
  const changed = new DataView(content.buffer);
  changed.setUint16(place.at, UPRIGHT, place.isLittleEndian);
  if (format === "PNG") changed.setUint32(exif.end, crc32(content.subarray(exif.start - 4, exif.end)));
  return { content, turn };
}

/** Return the `content` for a browser to decode, and the `turn` that is then left to make.
 * @param {Uint8Array<ArrayBuffer>} content @param {string} format */
export function separateTurn(content, format) {
  const unchanged = { content, turn: NO_TURN };
  if (format !== "PNG" && format !== "WebP") return unchanged;
  try {
    return takeTurn(content, format) ?? unchanged;
  } catch (error) {
    if (error instanceof RangeError) return unchanged; // damaged EXIF data does not spoil the picture
    throw error;
  }
}
