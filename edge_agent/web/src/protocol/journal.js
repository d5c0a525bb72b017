/**
 * All that must outlive the page: the logs without a receipt, the totals, and the screen's time. It does no I/O.
 *
 * The driver stores it whole, as one record. A receipt takes its log out and adds to the totals in the same write, so
 * it counts once. The open session is stored as a log with the outcome "died". The next page delivers that log, unless
 * the delta was finished: then it goes on with the upload.
 *
 * @import { Upload } from "./open_session.js"
 * @import { Device, Log, Outcome, Receipt } from "./types.js"
 *
 * @typedef {{sessions: number, energy_j: number, co2e_g: number, is_imputed: boolean}} Totals
 *
 * @typedef {object} StoredJournal
 * @property {Log[]} logs Those without a receipt, the oldest first.
 * @property {Totals} totals
 * @property {number} screen_s The time for which the screen was held on, and that is in no log yet.
 * @property {boolean} is_checked_in Whether a coordinator may have assigned a session since the last sign-off.
 * @property {Upload | null} upload The open session, if it has a delta.
 */

import { OpenSession } from "./open_session.js";

const SAVE_SCREEN_EVERY_S = 20;
const MAX_LOGS = 200; // beyond this the oldest go; they are of runs that ended before they could be delivered
const MAX_ENDED = 1000;

/** @type {Readonly<StoredJournal>} */
export const EMPTY_JOURNAL = {
  logs: [],
  totals: { sessions: 0, energy_j: 0, co2e_g: 0, is_imputed: false },
  screen_s: 0,
  is_checked_in: false,
  upload: null,
};

/** Return whether the page that left a journal had nothing more to tell the coordinator. @param {StoredJournal} stored */
export function isSettled({ logs, is_checked_in }) {
  return logs.length === 0 && !is_checked_in;
}

export class Journal {
  /** Whether the screen is held on now. */
  holdsScreen = false;

  /** By session, the oldest first. */
  #logs;
  /** The sessions that have ended, to recognise a late repeat of an assign. */
  #ended;
  #screen_s;
  #saved_s;

  /** @param {StoredJournal} stored @param {number} now_s */
  constructor({ logs, totals, screen_s, is_checked_in }, now_s) {
    this.#logs = new Map(logs.map((log) => [log.session, log]));
    this.#ended = [...this.#logs.keys()];
    this.#screen_s = screen_s;
    this.#saved_s = now_s;
    this.totals = totals;
    this.isCheckedIn = is_checked_in;
  }

  /** The logs without a receipt, the oldest first. */
  get logs() {
    return [...this.#logs.values()];
  }

  /** When the journal must be stored next, so that closing the page loses little of the screen's time. */
  get due_s() {
    return this.holdsScreen ? this.#saved_s + SAVE_SCREEN_EVERY_S : Infinity;
  }

  /** @param {string} session */
  hasEnded(session) {
    return this.#ended.includes(session);
  }

  /** Note that so much time has passed. @param {number} duration_s */
  elapse(duration_s) {
    if (this.holdsScreen) this.#screen_s += duration_s;
  }

  /**
   * Turn the "died" log of a stored upload back into its session. Return that, or null if there is no such log.
   *
   * @param {Upload} upload @param {Device} device @param {number} now_s
   */
  resume(upload, device, now_s) {
    const snapshot = this.#logs.get(upload.assign.session);
    if (!snapshot) return null;
    this.#logs.delete(snapshot.session);
    this.#ended = [...this.#logs.keys()];
    this.#screen_s += snapshot.usage.screen_s;
    return OpenSession.resumed(upload, snapshot, device, now_s);
  }

  /**
   * Add the log of a session that ends now, and return it. It takes all the screen's time so far.
   *
   * @param {OpenSession} session @param {Outcome} outcome @param {string} detail @param {number} now_s
   */
  addLog(session, outcome, detail, now_s) {
    const log = session.log(outcome, detail, this.#screen_s, now_s);
    this.#screen_s = 0;
    this.#ended = [...this.#ended.slice(-MAX_ENDED), log.session];
    this.#logs.set(log.session, log);
    if (this.#logs.size > MAX_LOGS) this.#logs.delete([...this.#logs.keys()][0]);
    if (outcome === "completed" && !session.assign.final && !session.assign.only_scores) {
      this.totals = { ...this.totals, sessions: this.totals.sessions + 1 };
    }
    return log;
  }

  /** Delete a receipt's log, and add its cost to the totals. Return whether the log was still here. @param {Receipt} receipt */
  settle({ session, energy_j, co2e_g, is_imputed }) {
    if (!this.#logs.delete(session)) return false;
    this.totals = {
      sessions: this.totals.sessions,
      energy_j: this.totals.energy_j + (energy_j ?? 0),
      co2e_g: this.totals.co2e_g + (co2e_g ?? 0),
      is_imputed: this.totals.is_imputed || is_imputed === true,
    };
    return true;
  }

  /** Return the record that is to be stored now. @param {OpenSession | null} session @param {number} now_s @returns {StoredJournal} */
  save(session, now_s) {
    this.#saved_s = now_s;
    const died = session ? [session.log("died", "the page was closed", this.#screen_s, now_s)] : [];
    return {
      logs: [...this.logs, ...died],
      totals: this.totals,
      screen_s: session ? 0 : this.#screen_s,
      is_checked_in: this.isCheckedIn,
      upload: session?.upload(now_s) ?? null,
    };
  }
}
