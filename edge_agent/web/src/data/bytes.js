/** Reads and hashes the bytes of a device's data, and limits the memory that they take. */

import { refOf } from "../protocol/blobs.js";
import { DataError } from "./errors.js";

/** The most memory that a dataset may take. A page cannot keep it on disk, and phones end tabs that take much more. */
const MAX_DATA_BYTES = 512 * 2 ** 20;
export const BLOCK_BYTES = 2 ** 22;

/** Throw `DataError` if data of this size may not be loaded. @param {number} sizeBytes @param {string} fix */
export function checkSize(sizeBytes, fix) {
  if (sizeBytes > MAX_DATA_BYTES) {
    const [needed, limit] = [sizeBytes, MAX_DATA_BYTES].map((bytes) => Math.ceil(bytes / 2 ** 20));
    throw new DataError(`The data needs ${needed} MiB of memory, and a browser may use ${limit} MiB for it. ${fix}.`);
  }
}

/** Return a range of a file, which is shorter if the file ends first. @param {Blob} file */
export async function readBytes(file, start = 0, end = file.size) {
  try {
    return new Uint8Array(await file.slice(start, end).arrayBuffer());
  } catch {
    throw new DataError("The file cannot be read, as it was changed, moved or deleted. Pick it again.");
  }
}

/** Return a few bytes as a text with one character each. @param {Uint8Array} bytes */
export function textOf(bytes) {
  return String.fromCharCode(...bytes);
}

/** Return the SHA-256 of some bytes or a text, in hexadecimal. @param {Uint8Array<ArrayBuffer> | string} content */
export async function hashOf(content) {
  const bytes = typeof content === "string" ? new TextEncoder().encode(content) : content;
  return (await refOf(bytes)).sha256;
}

/** Return a hash of content of any size. It goes block by block, as Web Crypto copies all that it is given.
 * @param {Blob | ArrayBufferView} content */
export async function hashInBlocks(content) {
  const sizeBytes = content instanceof Blob ? content.size : content.byteLength;
  const hashes = [];
  for (let start = 0; start < sizeBytes; start += BLOCK_BYTES) {
    const end = Math.min(start + BLOCK_BYTES, sizeBytes);
    const block =
      content instanceof Blob
        ? await readBytes(content, start, end)
        : new Uint8Array(content.buffer, content.byteOffset + start, end - start).slice();
    hashes.push(await hashOf(block));
  }
  return hashes.length === 1 ? hashes[0] : hashOf(hashes.join());
}

const CRC_TABLE = Int32Array.from({ length: 256 }, (_, byte) => {
  let remainder = byte;
  for (let bit = 0; bit < 8; bit++) remainder = remainder & 1 ? (remainder >>> 1) ^ 0xedb88320 : remainder >>> 1;
  return remainder;
});

/** Return the CRC-32 of all bytes so far, given that of the `earlier` ones. @param {Uint8Array} bytes */
export function crc32(bytes, earlier = 0) {
  let crc = ~earlier;
  for (let at = 0; at < bytes.length; at++) crc = CRC_TABLE[(crc ^ bytes[at]) & 255] ^ (crc >>> 8);
  return ~crc >>> 0;
}
