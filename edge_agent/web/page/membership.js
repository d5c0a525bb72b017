/** This browser's place in a fleet: its link or identity, and what the server last said about it. */

import { forget, JoinError, join, joined, leave, preview } from "../src/index.js";
import { dropLink, HOME, takeLink } from "./link.js";

/** @import { Identity, Preview } from "../src/index.js" */

/** Asking again may give another answer after these reasons, and after no other. */
const PASSING = ["offline", "busy", "unavailable", "storage"];

/** @param {string | Identity} who @returns {Promise<Preview | JoinError>} */
async function ask(who) {
  try {
    return await preview(who);
  } catch (error) {
    if (error instanceof JoinError) return error;
    throw error;
  }
}

/** @param {unknown} answer @returns {answer is JoinError & {isFinal: true}} */
function isRefusal(answer) {
  return answer instanceof JoinError && !PASSING.includes(answer.reason);
}

export class Membership {
  /** @type {Identity | null} */
  identity = null;
  /** A link that has not been used here. @type {string | null} */
  link = null;
  /** Whether the person opened another link although they have joined. If it is valid, it waits in case they leave. */
  hasSpareLink = false;
  /** The server's last answer. @type {Preview | null} */
  offer = null;
  /** Why the server will not have this browser, or nothing. */
  refusal = "";
  /** Whether the server did not answer when it was last asked. */
  isOffline = false;
  #isIdentityRefused = false;

  async load() {
    const isOfThisFleet = (/** @type {Identity} */ { broker }) => new URL(".", broker).pathname === HOME.pathname;
    this.identity = (await joined()).find(isOfThisFleet) ?? null;
    this.readLink();
  }

  readLink() {
    this.link = takeLink();
    this.hasSpareLink = false;
  }

  get hasJoined() {
    return this.identity !== null && !this.#isIdentityRefused;
  }

  /** Ask the server what it offers. This spends no code. A link counts only if there is no identity that still works. */
  async refresh() {
    let answer = this.identity && (await ask(this.identity));
    if (isRefusal(answer)) this.#isIdentityRefused = true;
    else if (answer && !(answer instanceof JoinError)) this.#isIdentityRefused = false;

    if (this.link && !this.hasJoined) answer = await ask(this.link);
    else if (this.link && !this.hasSpareLink) await this.#setLinkAside(this.link);

    this.isOffline = answer instanceof JoinError && !isRefusal(answer);
    if (this.isOffline) return;
    this.refusal = answer instanceof JoinError ? answer.message : "";
    this.offer = answer instanceof JoinError ? null : answer;
  }

  /** Spend the link, unless this browser has joined. A refusal is left in `refusal`, and anything else is thrown. */
  async join() {
    if (this.hasJoined || !this.link) return;
    const refused = this.identity;
    try {
      this.identity = await join(this.link);
    } catch (error) {
      if (!isRefusal(error)) throw error;
      [this.refusal, this.offer] = [error.message, null];
      return;
    }
    this.#isIdentityRefused = false;
    this.#dropLink();
    if (refused && refused.user !== this.identity.user) await forget(refused);
  }

  /** Erase the identity and the library's state, whether or not the server can be told. Return whether it was told. */
  async leave() {
    const { identity } = this;
    let isTold = true;
    if (identity) {
      await leave(identity).catch(() => {
        isTold = false;
        return forget(identity);
      });
    }
    if (this.refusal) this.#dropLink();
    [this.identity, this.offer, this.refusal, this.hasSpareLink] = [null, null, "", false];
    return isTold;
  }

  /** @param {string} link */
  async #setLinkAside(link) {
    const answer = await ask(link);
    if (answer instanceof JoinError && !isRefusal(answer)) return;
    this.hasSpareLink = answer instanceof JoinError || answer.name !== this.identity?.name;
    if (answer instanceof JoinError || !this.hasSpareLink) this.#dropLink();
  }

  #dropLink() {
    dropLink();
    this.link = null;
  }
}
