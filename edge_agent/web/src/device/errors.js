/** The errors that end a session, and what the person and the coordinator are told of them. */

import { SessionError } from "../engine.js";

/** A session cannot go on. `message` is for the person, and `detail` for the coordinator. */
export class WorkError extends Error {
  name = "WorkError";

  /** @param {string} message @param {string} detail It must say nothing about the data. */
  constructor(message, detail) {
    super(message);
    this.detail = detail;
  }
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/**
 * Return what the coordinator is told. An unforeseen error may quote the data, so it gets no words.
 *
 * @param {unknown} error
 */
export function detailOf(error) {
  if (error instanceof WorkError || error instanceof SessionError) return error.detail;
  return "the browser agent failed; its page says why";
}
