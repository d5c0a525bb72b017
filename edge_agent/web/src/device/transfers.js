/**
 * Moves a session's files over the link: downloads into the cache, and the upload of its delta.
 *
 * @import { BlobRef, Bytes, Chunk, UpMessage, Want } from "../protocol/types.js"
 * @import { FileCache, PartialFile } from "./files.js"
 * @typedef {(message: UpMessage) => Promise<boolean>} Send It gives false if the connection is lost.
 *
 * @typedef {object} Transfer
 * @property {Receiver} receiver
 * @property {PartialFile[]} files
 * @property {Promise<boolean>[]} writes Those of its chunks to the cache.
 * @property {number} step The progress that one chunk makes.
 * @property {() => void} end
 */

import { chunkCount } from "../protocol/blobs.js";
import { CHUNK_BYTES } from "../protocol/messages.js";
import { Receiver } from "../protocol/receiver.js";
import { now_s } from "./clock.js";
import { WorkError } from "./errors.js";

const POLL_S = 0.5; // how often to see whether a request must be repeated

/** Fetches files for one session, until its `signal` is aborted. */
export class Download {
  /** The share of the files being fetched that is here, from 0 to 1. */
  progress = 0;

  #cache;
  #send;
  #signal;
  /** @type {Transfer | null} */
  #transfer = null;

  /** @param {FileCache} cache @param {Send} send @param {AbortSignal} signal */
  constructor(cache, send, signal) {
    this.#cache = cache;
    this.#send = send;
    this.#signal = signal;
    signal.addEventListener("abort", () => this.#transfer?.end());
  }

  /**
   * Return files by hash, fetching in this order whatever the cache lacks of them.
   *
   * @param {BlobRef[]} refs @returns {Promise<Record<string, Blob>>}
   */
  async fetch(refs) {
    /** @type {Record<string, Blob>} */
    const blobs = {};
    const partial = [];
    const distinct = [...new Map(refs.map((ref) => [ref.sha256, ref])).values()];
    for (const ref of distinct) {
      const file = await this.#cache.open(ref);
      this.#signal.throwIfAborted();
      if (file instanceof Blob) blobs[ref.sha256] = file;
      else partial.push(file);
    }
    const total = distinct.reduce((chunks, ref) => chunks + chunkCount(ref), 0);
    await this.#receive(partial, total);
    for (const file of partial) {
      const blob = await this.#cache.finish(file);
      if (blob) blobs[file.ref.sha256] = blob;
      else if (file.isResumed)
        Object.assign(blobs, await this.fetch([file.ref])); // its stored chunks were damaged
      else throw new WorkError("a file of the model arrived damaged", "a downloaded file does not match its hash");
    }
    this.#signal.throwIfAborted();
    return blobs;
  }

  /** Store a chunk if it was asked for. @param {Chunk} chunk */
  accept(chunk) {
    const transfer = this.#transfer;
    const file = transfer?.files.find(({ ref }) => ref.sha256 === chunk.sha256);
    if (!transfer || !file || !transfer.receiver.accept(chunk, now_s())) return;
    transfer.writes.push(this.#cache.write(file, chunk.index, chunk.data));
    this.progress = Math.min(this.progress + transfer.step, 1);
    if (transfer.receiver.isComplete) transfer.end();
    else this.#ask();
  }

  /** Ask again for whatever a lost connection took with it. */
  hurry() {
    this.#transfer?.receiver.hurry();
    this.#ask();
  }

  /**
   * Fetch the chunks that these files lack, and wait until they are stored.
   *
   * @param {PartialFile[]} files @param {number} total
   */
  async #receive(files, total) {
    const receiver = new Receiver(files);
    if (receiver.isComplete) return;
    this.progress = 1 - files.reduce((chunks, file) => chunks + file.lacking.size, 0) / total;
    /** @type {Promise<boolean>[]} */
    const writes = [];
    const timer = setInterval(() => this.#ask(), POLL_S * 1000);
    await new Promise((resolve) => {
      this.#transfer = { receiver, files, writes, step: 1 / total, end: () => resolve(null) };
      this.#ask();
    });
    clearInterval(timer);
    this.#transfer = null;
    await Promise.all(writes);
    this.#signal.throwIfAborted();
  }

  #ask() {
    for (const body of this.#transfer?.receiver.wants(now_s()) ?? []) this.#send({ kind: "want", body });
  }
}

/** Sends the chunks of a delta that the coordinator asks for, in that order, until its `signal` is aborted. */
export class Upload {
  #ref;
  #bytes;
  #send;
  #signal;
  /** @type {Set<number>} */
  #wanted = new Set();
  #reached = 0;
  #isSending = false;

  /** @param {BlobRef} ref @param {Bytes} bytes @param {Send} send @param {AbortSignal} signal */
  constructor(ref, bytes, send, signal) {
    this.#ref = ref;
    this.#bytes = bytes;
    this.#send = send;
    this.#signal = signal;
  }

  /** How far into the delta it has sent, from 0 to 1. */
  get progress() {
    return this.#reached / Math.max(chunkCount(this.#ref), 1);
  }

  /** @param {Want} want */
  async serve({ sha256, chunks }) {
    if (sha256 !== this.#ref.sha256) return;
    for (const index of chunks) if (index < chunkCount(this.#ref)) this.#wanted.add(index);
    if (this.#isSending) return;
    this.#isSending = true;
    // This loop also reaches the chunks that are asked for while it waits.
    for (const index of this.#wanted) {
      if (this.#signal.aborted) break;
      this.#wanted.delete(index);
      this.#reached = Math.max(this.#reached, index + 1);
      const data = this.#bytes.subarray(index * CHUNK_BYTES, (index + 1) * CHUNK_BYTES);
      const isSent = await this.#send({ kind: "chunk", body: { sha256, index, data } });
      if (!isSent) this.#wanted.clear(); // the coordinator asks again, and the rest would only count as sent
    }
    this.#isSending = false;
  }
}
