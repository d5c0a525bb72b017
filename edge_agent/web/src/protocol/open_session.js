/**
 * The session that is under way: its phase, its lease, its offer, and what its log would say now.
 *
 * @import { Phase } from "./meter.js"
 * @import { Assign, Device, Log, Offer, Outcome } from "./types.js"
 *
 * @typedef {{assign: Assign, offer: Offer, lease_left_s: number}} Upload What the next page needs to go on uploading.
 */

import { Meter } from "./meter.js";
import { asText } from "./schema.js";

export class OpenSession {
  /** Set once the delta is finished. @type {Offer | null} */
  offer = null;

  #device;

  /** @param {Assign} assign @param {Device} device @param {number} now_s */
  constructor(assign, device, now_s) {
    this.#device = device;
    this.assign = assign;
    this.meter = new Meter("download", device.threads, now_s);
    /** When the lease ends. */
    this.deadline_s = now_s + assign.lease_s;
    /** When next to store its log, and to repeat any offer. */
    this.repeat_s = now_s;
  }

  /**
   * Return the session that the last page left in its upload.
   *
   * @param {Upload} upload @param {Log} snapshot Its log, as last stored.
   * @param {Device} device @param {number} now_s
   */
  static resumed({ assign, offer, lease_left_s }, snapshot, device, now_s) {
    const session = new OpenSession(assign, device, now_s);
    session.offer = offer;
    session.meter = new Meter("upload", snapshot.device.threads, now_s, snapshot.usage);
    session.deadline_s = now_s + lease_left_s;
    return session;
  }

  /** Return what `resumed` takes, or null if there is no delta yet. @param {number} now_s @returns {Upload | null} */
  upload(now_s) {
    return this.offer && { assign: this.assign, offer: this.offer, lease_left_s: this.deadline_s - now_s };
  }

  /** Count a chunk that was received or sent. @param {number} size_bytes @param {number} now_s */
  moved(size_bytes, now_s) {
    this.meter.moved(size_bytes, now_s);
    this.#renewDelivery(now_s);
  }

  /** @param {Phase} phase @param {number} now_s */
  enter(phase, now_s) {
    this.meter.advance(now_s, phase);
    this.#renewDelivery(now_s);
  }

  /** Enter the upload. Under privacy terms, only the delta is offered. @param {Omit<Offer, "session">} result @param {number} now_s */
  trained(result, now_s) {
    this.enter("upload", now_s);
    this.offer = { session: this.assign.session, ...(this.assign.privacy ? { delta: result.delta } : result) };
  }

  /**
   * Return the log that the session would have if it ended now.
   *
   * @param {Outcome} outcome @param {string} detail @param {number} screen_s @param {number} now_s @returns {Log}
   */
  log(outcome, detail, screen_s, now_s) {
    const { run, session, privacy } = this.assign;
    const usage = { ...this.meter.read(now_s), screen_s };
    // Under privacy terms, no figure that comes from the data is sent.
    if (privacy) Object.assign(usage, { examples: 0, steps: 0, batched: 0, loss: null, prefix_rows: null });
    return { run, session, device: this.#device, usage, outcome, detail: asText(detail) };
  }

  /** Say in which phase the lease ended, and how far that had got. @param {number} now_s */
  timeoutDetail(now_s) {
    const { assign, meter, offer } = this;
    const { download_bytes, upload_bytes, steps } = meter.read(now_s);
    if (assign.final && meter.phase !== "compute") {
      return `the final model's delivery stalled, after ${megabytes(download_bytes)} MB`;
    }
    let where = `the download, after ${megabytes(download_bytes)} MB`;
    if (offer) {
      const total_bytes = offer.delta.size_bytes;
      where = `the upload, after ${megabytes(Math.min(upload_bytes, total_bytes))} of ${megabytes(total_bytes)} MB`;
    } else if (meter.phase === "compute") {
      where = assign.privacy ? "training" : `training, after ${steps} steps`;
    }
    return `the lease ended during ${where}; server.session_timeout_s sets its length`;
  }

  /** Start a delivery's lease afresh, as it has made progress. @param {number} now_s */
  #renewDelivery(now_s) {
    if (this.assign.final) this.deadline_s = now_s + this.assign.lease_s;
  }
}

/** @param {number} size_bytes */
function megabytes(size_bytes) {
  return (size_bytes / 1e6).toFixed(2);
}
