/**
 * The cache of files, by hash.
 *
 * A file is stored as its chunks, each as soon as it arrives, so a download resumes after a reload. A file is checked
 * against its hash whenever it is read from storage. Those in use are then held as Blobs, which the browser may keep
 * outside the page's memory.
 *
 * @import { BlobRef, Bytes } from "../protocol/types.js"
 * @import { Store } from "./store.js"
 * @typedef {{ref: BlobRef, bytes: Bytes, lacking: Set<number>, isResumed: boolean}} PartialFile
 */

import { chunkBytes, chunkCount, refOf } from "../protocol/blobs.js";
import { CHUNK_BYTES } from "../protocol/messages.js";

const PREFIX = "chunk/";
const READS_AT_ONCE = 16;

export class FileCache {
  #store;
  /** The files that have passed their check. @type {Map<string, Blob>} */
  #checked = new Map();

  /** @param {Store} store */
  constructor(store) {
    this.#store = store;
  }

  /** Return a file, or null if it is incomplete or damaged. @param {BlobRef} ref */
  async read(ref) {
    const file = await this.open(ref);
    if (file instanceof Blob) return file;
    return file.lacking.size === 0 ? this.finish(file) : null;
  }

  /**
   * Return a file if it is in use, or else as much as is stored.
   *
   * @param {BlobRef} ref @returns {Promise<Blob | PartialFile>}
   */
  async open(ref) {
    const checked = this.#checked.get(ref.sha256);
    if (checked) return checked;
    const bytes = new Uint8Array(ref.size_bytes);
    const indices = Array.from({ length: chunkCount(ref) }, (_, index) => index);
    const stored = new Set(await this.#store.keys(`${PREFIX}${ref.sha256}/`));
    const found = indices.filter((index) => stored.has(keyOf(ref, index)));
    const lacking = new Set(indices);
    const load = async (/** @type {number} */ index) => {
      const data = await this.#store.get(keyOf(ref, index)).catch(() => null); // unreadable, and so fetched again
      if (!(data instanceof Uint8Array) || data.length !== chunkBytes(ref, index)) return;
      bytes.set(data, index * CHUNK_BYTES);
      lacking.delete(index);
    };
    while (found.length > 0) await Promise.all(found.splice(0, READS_AT_ONCE).map(load));
    return { ref, bytes, lacking, isResumed: lacking.size < indices.length };
  }

  /**
   * Add a chunk, and return whether it is on disk.
   *
   * @param {PartialFile} file @param {number} index @param {Bytes} data
   */
  write(file, index, data) {
    file.bytes.set(data, index * CHUNK_BYTES);
    file.lacking.delete(index);
    return this.#store.put(keyOf(file.ref, index), data);
  }

  /**
   * Check a complete file, and return it. If it does not match its hash, delete it and return null.
   *
   * @param {PartialFile} file
   */
  async finish({ ref, bytes }) {
    if ((await refOf(bytes)).sha256 !== ref.sha256) {
      await this.#store.delete(`${PREFIX}${ref.sha256}/`);
      return null;
    }
    const blob = new Blob([bytes]);
    this.#checked.set(ref.sha256, blob);
    return blob;
  }

  /** Store a file that was made here, and return whether it is on disk. @param {BlobRef} ref @param {Bytes} bytes */
  async add(ref, bytes) {
    const writes = Array.from({ length: chunkCount(ref) }, (_, index) =>
      this.#store.put(keyOf(ref, index), bytes.slice(index * CHUNK_BYTES, (index + 1) * CHUNK_BYTES)),
    );
    return (await Promise.all(writes)).every(Boolean);
  }

  /** Delete every file, whole or partial, but those with these hashes. @param {Iterable<string>} hashes */
  async keepOnly(hashes) {
    const kept = new Set(hashes);
    for (const sha256 of this.#checked.keys()) if (!kept.has(sha256)) this.#checked.delete(sha256);
    const stored = new Set((await this.#store.keys(PREFIX)).map((key) => key.split("/")[1]));
    const unwanted = [...stored].filter((sha256) => !kept.has(sha256));
    await Promise.all(unwanted.map((sha256) => this.#store.delete(`${PREFIX}${sha256}/`)));
  }
}

/** @param {BlobRef} ref @param {number} index */
function keyOf(ref, index) {
  return `${PREFIX}${ref.sha256}/${index}`;
}
