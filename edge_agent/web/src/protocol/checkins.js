/**
 * Decides when a browser checks in, without I/O. `fedwatt_agent/session/check_ins.py` has the same rules.
 *
 * A check-in is repeated every `HELLO_EVERY_S` until the coordinator answers it with `noted`, which an older
 * coordinator never does. The device is then *quiet*: the broker's keepalive and will show that it is there, and it
 * checks in only when it has news, when it is asked, and at a rare refresh. It is never quiet during a session.
 *
 * `noted` also gives each device its own delay, which spreads out whatever a whole fleet would otherwise do at once:
 * answering a `census`, reconnecting, and repeating a check-in while the coordinator is away.
 *
 * @import { Census, Noted } from "./types.js"
 */

export const HELLO_EVERY_S = 20;
const MAX_FIRST_DELAY_S = 1; // before answering a census, for a device that has not been given a delay
const CONFIRM_AFTER_S = 2; // from the start of a session to its first check-in

export class CheckIns {
  /** When the next check-in is to be sent. */
  due_s = 0;

  #random;
  #serial = 0;
  /** The first of the check-ins whose answer would make the device quiet. @type {number | null} */
  #awaited = null;
  /** The latest census that it has heard of. @type {string | null} */
  #census = null;
  /** @type {number | null} */
  #givenDelay_s = null;
  #logsWait_s = HELLO_EVERY_S;
  #isBusy = false;

  /** @param {() => number} random Gives a number from 0 to 1. */
  constructor(random) {
    this.#random = random;
  }

  /** How long the device holds back after a restart of the coordinator or the broker. In a session it does not. */
  get delay_s() {
    return this.#isBusy ? 0 : (this.#givenDelay_s ?? 0);
  }

  /**
   * Return the number of a check-in that is sent now, and plan to repeat it within `every_s` and the delay.
   *
   * If it `isRepeat`, a late answer to the first still counts. Otherwise a coordinator with a backlog would never make
   * any device quiet, and so never catch up.
   *
   * @param {number} now_s @param {number} every_s @param {boolean} isRepeat
   */
  nextSerial(now_s, every_s, isRepeat) {
    this.#serial += 1;
    if (this.#awaited === null || !isRepeat) this.#awaited = this.#isBusy ? null : this.#serial;
    this.due_s = now_s + this.#jittered(every_s) + this.delay_s;
    return this.#serial;
  }

  /** Check in by then at the latest. A late answer to an earlier check-in does not put that off. @param {number} by_s */
  hurry(by_s) {
    this.due_s = Math.min(this.due_s, by_s);
    this.#awaited = null;
    this.#logsWait_s = HELLO_EVERY_S;
  }

  /**
   * Check in before the coordinator probes, as on a slow link a probe would wait behind the download.
   *
   * @param {number} now_s
   */
  beginSession(now_s) {
    this.#isBusy = true;
    this.hurry(now_s + CONFIRM_AFTER_S);
  }

  /** Check in `by_s`, which tells the coordinator that the device is free. @param {number} by_s */
  endSession(by_s) {
    this.#isBusy = false;
    this.hurry(by_s);
  }

  /**
   * If this answers the device's latest news, be quiet until the refresh.
   *
   * A device that `hasLogs` repeats them sooner, at doubling intervals, as their run may not be served any more.
   *
   * @param {Noted} noted @param {number} now_s @param {boolean} hasLogs
   */
  onNoted(noted, now_s, hasLogs) {
    if (this.#awaited === null || noted.serial < this.#awaited) return;
    this.#awaited = null;
    this.#census = noted.census;
    this.#givenDelay_s = noted.delay_s;
    let wait_s = Math.max(noted.refresh_s, HELLO_EVERY_S);
    if (hasLogs) {
      wait_s = Math.min(wait_s, this.#logsWait_s);
      this.#logsWait_s = 2 * wait_s;
    }
    this.due_s = now_s + this.#jittered(wait_s);
  }

  /** Plan to check in after the delay, unless the census is a repeat. @param {Census} census @param {number} now_s */
  onCensus({ name }, now_s) {
    if (name === this.#census) return;
    this.#census = name;
    this.hurry(now_s + (this.#givenDelay_s === null ? MAX_FIRST_DELAY_S * this.#random() : this.delay_s));
  }

  /** Forget the delay. The call may be from an older coordinator, which takes silence to mean a device is gone. */
  onCall() {
    this.#givenDelay_s = null;
  }

  /** @param {number} wait_s */
  #jittered(wait_s) {
    return (wait_s * (1 + this.#random())) / 2;
  }
}
