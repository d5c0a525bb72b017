/**
 * Adds up what a session uses: the time in each phase, the bytes that it moves, and the counters of its training.
 *
 * @import { Usage } from "./types.js"
 * @typedef {"download" | "compute" | "upload"} Phase
 */

const MAX_TRANSFER_GAP_S = 20; // the time of one chunk at 50 kbit/s; a longer gap means that the transfer paused
const RADIO_TAIL_S = 0.5; // how long a radio stays powered after its last packet

/** @type {Readonly<Usage>} */
const NO_USAGE = {
  download_s: 0,
  compute_s: 0,
  upload_s: 0,
  waiting_s: 0,
  cpu_s: 0,
  screen_s: 0,
  download_bytes: 0,
  upload_bytes: 0,
  examples: 0,
  steps: 0,
  batched: 0,
  stepping_s: 0,
  loss: null,
  runtime: "",
};

export class Meter {
  /** The usage up to `#since_s`, which is when bytes last moved or the phase changed. */
  #usage;
  #since_s;
  #threads;

  /**
   * @param {Phase} phase @param {number} threads @param {number} now_s
   * @param {Usage} before What the session used before a reload.
   */
  constructor(phase, threads, now_s, before = NO_USAGE) {
    this.phase = phase;
    this.#threads = threads;
    this.#since_s = now_s;
    this.#usage = { ...before };
  }

  /** Note progress, and then enter any new phase. @param {number} now_s */
  advance(now_s, phase = this.phase) {
    const isPause = now_s - this.#since_s > MAX_TRANSFER_GAP_S;
    this.#usage = this.#with(now_s, isPause ? RADIO_TAIL_S : Infinity);
    this.#since_s = now_s;
    this.phase = phase;
  }

  /** Count a chunk that was received or sent. @param {number} size_bytes @param {number} now_s */
  moved(size_bytes, now_s) {
    this.#usage[this.phase === "upload" ? "upload_bytes" : "download_bytes"] += size_bytes;
    this.advance(now_s);
  }

  /** Take the latest counters of the training. @param {Partial<Usage>} counters */
  count(counters) {
    Object.assign(this.#usage, counters);
  }

  /**
   * Return the usage so far. A page has no CPU clock, so each of its threads counts as busy throughout the computing.
   *
   * @param {number} now_s @returns {Usage}
   */
  read(now_s) {
    const usage = this.#with(now_s, RADIO_TAIL_S);
    return { ...usage, cpu_s: usage.compute_s * this.#threads };
  }

  /**
   * Return the usage with the time since the last progress. In a transfer, any of that beyond `radio_s` is waiting.
   *
   * @param {number} now_s @param {number} radio_s
   */
  #with(now_s, radio_s) {
    const gap_s = now_s - this.#since_s;
    const busy_s = this.phase === "compute" ? gap_s : Math.min(gap_s, radio_s);
    const usage = { ...this.#usage };
    usage[`${this.phase}_s`] += busy_s;
    usage.waiting_s += gap_s - busy_s;
    return usage;
  }
}
