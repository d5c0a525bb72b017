/** Reads a picture's format and size from its file, so that one which would exhaust the memory is never decoded. */

/** @typedef {{format: string | null, pixels: number}} Facts `pixels` is 0 if the file does not show it. */

/** @param {Uint8Array} bytes @param {number} start @param {number} length */
function textAt(bytes, start, length) {
  return String.fromCharCode(...bytes.subarray(start, start + length));
}

/** Walk a JPEG's segments to the frame header. That skips the thumbnail in its EXIF data. @param {DataView} view */
function jpegPixels(view) {
  for (let at = 2; ; ) {
    const marker = view.getUint8(at + 1);
    if (view.getUint8(at) !== 0xff || marker === 0xff) {
      at++; // filling between segments
    } else if (marker >> 4 === 0xc && ![0xc4, 0xc8, 0xcc].includes(marker)) {
      return view.getUint16(at + 5) * view.getUint16(at + 7);
    } else {
      at += 2 + view.getUint16(at + 2);
    }
  }
}

/** @param {DataView} view @param {string} kind The name of the first chunk. */
function webpPixels(view, kind) {
  const side = (/** @type {number} */ at, /** @type {number} */ bits, shift = 0) =>
    (view.getUint32(at, true) >>> shift) & (2 ** bits - 1);
  if (kind === "VP8X") return (side(24, 24) + 1) * (side(27, 24) + 1);
  if (kind === "VP8L") return (side(21, 14) + 1) * (side(21, 14, 14) + 1);
  return side(26, 14) * side(26, 14, 16);
}

/** Return the largest size that the `ispe` boxes of a HEIC or AVIF file state. @param {Uint8Array} bytes
 * @param {DataView} view */
function heifPixels(bytes, view) {
  const boxes = new TextDecoder("latin1").decode(bytes.subarray(0, 2 ** 16)).matchAll(/\0\0\0.ispe\0\0\0\0/g);
  return Math.max(0, ...Array.from(boxes, ({ index }) => view.getUint32(index + 12) * view.getUint32(index + 16)));
}

/** @param {Uint8Array} bytes @param {DataView} view @returns {[string | null, () => number]} */
function recognise(bytes, view) {
  const start = textAt(bytes, 0, 16);
  if (start.startsWith("\xff\xd8")) return ["JPEG", () => jpegPixels(view)];
  if (start.startsWith("\x89PNG")) return ["PNG", () => view.getUint32(16) * view.getUint32(20)];
  if (start.startsWith("GIF8")) return ["GIF", () => view.getUint16(6, true) * view.getUint16(8, true)];
  if (start.startsWith("WEBP", 8)) return ["WebP", () => webpPixels(view, start.slice(12))];
  if (/^.{4}ftypavi/s.test(start)) return ["AVIF", () => heifPixels(bytes, view)];
  if (/^.{4}ftyp(hei|hev|mif1)/s.test(start)) return ["HEIC", () => heifPixels(bytes, view)];
  if (start.startsWith("II*\0") || start.startsWith("MM\0*")) return ["TIFF", () => 0];
  if (!start.startsWith("BM")) return [null, () => 0];
  // The oldest kind of BMP has a header of 12 bytes, with sides of 16 bits.
  return ["BMP", () => (bytes[14] === 12 ? 0 : Math.abs(view.getInt32(18, true) * view.getInt32(22, true)))];
}

/** @param {Uint8Array} bytes The whole file. @returns {Facts} */
export function factsOf(bytes) {
  const [format, pixels] = recognise(bytes, new DataView(bytes.buffer, bytes.byteOffset, bytes.length));
  try {
    return { format, pixels: pixels() };
  } catch {
    return { format, pixels: 0 }; // the file ends too soon, which its decoder will report
  }
}
