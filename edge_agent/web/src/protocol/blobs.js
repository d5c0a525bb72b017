/**
 * Files that are named by their hash, and their division into chunks.
 *
 * @import { BlobRef, Bytes } from "./types.js"
 */

import { CHUNK_BYTES } from "./messages.js";

/** @param {Uint8Array} bytes */
export function toHex(bytes) {
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** @param {string} hex */
export function fromHex(hex) {
  return Uint8Array.from(hex.match(/../g) ?? [], (pair) => Number.parseInt(pair, 16));
}

/** Return so many random bytes, in hex. @param {number} size_bytes */
export function randomHex(size_bytes) {
  return toHex(crypto.getRandomValues(new Uint8Array(size_bytes)));
}

/** Return the hash and size of a file. @param {Bytes} bytes @returns {Promise<BlobRef>} */
export async function refOf(bytes) {
  return { sha256: toHex(new Uint8Array(await crypto.subtle.digest("SHA-256", bytes))), size_bytes: bytes.length };
}

/** @param {BlobRef} ref */
export function chunkCount(ref) {
  return Math.ceil(ref.size_bytes / CHUNK_BYTES);
}

/** Return the size of a file's chunk. Only the last is short. @param {BlobRef} ref @param {number} index */
export function chunkBytes(ref, index) {
  return Math.min(CHUNK_BYTES, ref.size_bytes - index * CHUNK_BYTES);
}
