/**
 * Converts between a message and an MQTT payload, which is JSON except for a chunk.
 *
 * @import { Bytes, Chunk, DownMessage, UpMessage } from "./types.js"
 */

import { fromHex, toHex } from "./blobs.js";
import { CHUNK_BYTES, PARSERS } from "./messages.js";
import { SchemaError } from "./schema.js";

// A chunk's header has the file's SHA-256, the chunk's index and its checksum.
const INDEX_AT = 32;
const CHECKSUM_AT = 36;
const HEADER_BYTES = 40;
const MAX_PAYLOAD_BYTES = HEADER_BYTES + CHUNK_BYTES;

/** @param {UpMessage} message @returns {Bytes} */
export function encode({ kind, body }) {
  if (kind !== "chunk") return new TextEncoder().encode(JSON.stringify(body));
  const payload = new Uint8Array(HEADER_BYTES + body.data.length);
  const header = new DataView(payload.buffer);
  payload.set(fromHex(body.sha256));
  header.setUint32(INDEX_AT, body.index, true);
  header.setUint32(CHECKSUM_AT, checksum(body.data), true);
  payload.set(body.data, HEADER_BYTES);
  return payload;
}

/**
 * Return the message in a payload. Throw `SchemaError` if it is not a valid message of a kind that devices receive.
 *
 * @param {string} kind @param {Uint8Array} payload
 * @returns {DownMessage}
 */
export function decode(kind, payload) {
  if (payload.length > MAX_PAYLOAD_BYTES) throw new SchemaError(`longer than ${MAX_PAYLOAD_BYTES} bytes`);
  if (kind === "chunk") return { kind, body: decodeChunk(payload) };
  if (!Object.hasOwn(PARSERS, kind)) throw new SchemaError("unknown kind of message");
  const parse = PARSERS[/** @type {keyof typeof PARSERS} */ (kind)];
  return /** @type {DownMessage} */ ({ kind, body: parse(parseJson(payload)) });
}

/** @param {Uint8Array} payload @returns {unknown} */
function parseJson(payload) {
  try {
    return JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(payload));
  } catch {
    throw new SchemaError("not JSON");
  }
}

/** @param {Uint8Array} payload @returns {Chunk} */
function decodeChunk(payload) {
  if (payload.length < HEADER_BYTES) throw new SchemaError("shorter than a chunk's header");
  const header = new DataView(payload.buffer, payload.byteOffset, HEADER_BYTES);
  // Copy the data: the payload may be a view of a far larger buffer, all of which IndexedDB would store.
  const data = new Uint8Array(payload.subarray(HEADER_BYTES));
  if (checksum(data) !== header.getUint32(CHECKSUM_AT, true)) throw new SchemaError("wrong checksum");
  return { sha256: toHex(payload.subarray(0, INDEX_AT)), index: header.getUint32(INDEX_AT, true), data };
}

/** Return the sum of the data's little-endian 32-bit words, padded with zeros, modulo 2^32. @param {Bytes} data */
function checksum(data) {
  const words = new DataView(data.buffer, data.byteOffset, data.length);
  const tailAt = data.length - (data.length % 4);
  let sum = 0;
  for (let at = 0; at < tailAt; at += 4) sum = (sum + words.getInt32(at, true)) | 0;
  for (let at = tailAt; at < data.length; at++) sum += data[at] << (8 * (at - tailAt));
  return sum >>> 0;
}
