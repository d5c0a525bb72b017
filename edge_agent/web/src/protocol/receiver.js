/**
 * Decides which chunks of a download to ask for, and when to ask again. It does no I/O and reads no clock.
 *
 * The sender answers in the order asked. So a chunk is lost if one that was asked for later has come. Silence alone may
 * only mean a slow link, and is met by asking again for just the last chunk: once that comes, the lost ones are known.
 *
 * @import { BlobRef, Chunk, Want } from "./types.js"
 */

import { chunkBytes } from "./blobs.js";
import { MAX_WANTED_CHUNKS } from "./messages.js";

const MIN_RETRY_S = 2;
const MAX_RETRY_S = 30;
const WINDOW_S = 2; // how much data to have in flight; more would hold up MQTT's keepalive on a slow link

/** @typedef {{ref: BlobRef, index: number, isOvertaken: boolean}} Request */

export class Receiver {
  /** The chunks that are yet to be asked for. @type {Request[]} */
  #queued;
  /** Those that were asked for and have not come, in the order of asking. @type {Request[]} */
  #awaited = [];
  #received_s = 0;
  /** When the silence began that leads to a retry. */
  #quiet_s = 0;
  /** A running mean of the time between chunks. */
  #gap_s = 1;
  #retries = 0;

  /** @param {{ref: BlobRef, lacking: Iterable<number>}[]} files The chunks to fetch, in this order. */
  constructor(files) {
    this.#queued = files.flatMap(({ ref, lacking }) =>
      Array.from(lacking, (index) => ({ ref, index, isOvertaken: false })),
    );
  }

  get isComplete() {
    return this.#queued.length === 0 && this.#awaited.length === 0;
  }

  /** Ask again at once, as after a reconnection, which loses whatever was in flight. */
  hurry() {
    this.#queued = [...this.#awaited, ...this.#queued];
    this.#awaited = [];
    this.#retries = 0;
  }

  /** Return the requests to send now. Call it after each chunk, and once a second. @param {number} now_s */
  wants(now_s) {
    const patience_s = Math.min(Math.max(MIN_RETRY_S, 4 * this.#gap_s) * 2 ** this.#retries, MAX_RETRY_S);
    if (this.#awaited.length > 0 && now_s - this.#quiet_s >= patience_s) {
      this.#quiet_s = now_s;
      this.#retries += 1;
      return this.#ask(this.#awaited.slice(-1));
    }
    const overtaken = this.#awaited.filter((request) => request.isOvertaken);
    if (overtaken.length > 0) return this.#ask(overtaken);

    const window = Math.min(Math.max(Math.floor(WINDOW_S / this.#gap_s), 2), MAX_WANTED_CHUNKS);
    if (this.#awaited.length > window / 2) return [];
    if (this.#awaited.length === 0) this.#received_s = this.#quiet_s = now_s;
    return this.#ask(this.#queued.splice(0, window - this.#awaited.length));
  }

  /** Note a chunk's arrival, and return whether it was awaited. @param {Chunk} chunk @param {number} now_s */
  accept({ sha256, index, data }, now_s) {
    const position = this.#awaited.findIndex(
      (request) =>
        request.index === index && request.ref.sha256 === sha256 && chunkBytes(request.ref, index) === data.length,
    );
    this.#quiet_s = now_s; // even a repeat shows that the link is busy, with the awaited chunks queued behind it
    if (position < 0) return false;
    for (const request of this.#awaited.slice(0, position)) request.isOvertaken = true;
    this.#awaited.splice(position, 1);
    this.#gap_s = (this.#gap_s + now_s - this.#received_s) / 2;
    this.#received_s = now_s;
    this.#retries = 0;
    return true;
  }

  /**
   * Move these to the end of the awaited chunks, and return the messages that ask for them.
   *
   * @param {Request[]} asked
   */
  #ask(asked) {
    this.#awaited = [...this.#awaited.filter((request) => !asked.includes(request)), ...asked];
    /** @type {Want[]} */
    const wants = [];
    for (const request of asked) {
      request.isOvertaken = false;
      const last = wants.at(-1);
      if (last?.sha256 === request.ref.sha256) last.chunks.push(request.index);
      else wants.push({ sha256: request.ref.sha256, chunks: [request.index] });
    }
    return wants;
  }
}
