/** Why a session or a prediction failed, in words for the device's owner and in words for the coordinator. */

import { DataError, DeclinedError, PRIVATE_DETAIL, TooLittleDataError } from "../data/errors.js";
import { asText } from "../protocol/schema.js";
import { CheckError, GraphError, LoadError, OutOfMemoryError, UnusableError } from "../runtime/errors.js";

/** @import {FailureKind} from "./types.js" */

const NO_MEMORY = /allocation failed|out of memory|invalid (typed )?array length/i; // in the browsers' own words

/**
 * `message` is for the device's owner. `detail` goes to the coordinator, and never quotes the data. `kind` is one of:
 *
 * - `data`: the examples do not fit the model.
 * - `declined`: the session would break the row floor, the privacy terms or the memory limit.
 * - `training`: training gave no update, for example as it diverged.
 * - `unusable`: this browser cannot run this task.
 * - `unavailable`: the runtime's files did not arrive. A later session may work.
 * - `memory`: an allocation failed. The next session plans for less.
 * - `crashed`, `internal`: the worker died, or met an unforeseen error. The next session gets a new one.
 */
export class SessionError extends Error {
  name = "SessionError";

  /** @param {FailureKind} kind @param {string} message @param {string} [detail] */
  constructor(kind, message, detail = message) {
    super(message);
    this.kind = kind;
    this.detail = asText(detail);
  }
}

export class DivergedError extends SessionError {
  constructor() {
    super("training", "training diverged to NaN or infinity; lower local.lr or scale the data");
  }
}

/** The device declines work that would not fit into its memory. */
export class TooLittleMemoryError extends SessionError {
  /** @param {string} cause @param {string} [publicCause] */
  constructor(cause, publicCause = cause) {
    super("declined", `declined: ${cause}`, `declined: ${publicCause}`);
  }
}

/** Return whether the values in the data may have caused an error. @param {unknown} error */
export function mayComeFromData(error) {
  return [SessionError, DataError, DeclinedError, CheckError, GraphError].some((type) => error instanceof type);
}

/**
 * Return the `SessionError` that stands for any error. If the session `isPrivate`, the coordinator is not even told
 * whether the data is too short or does not fit.
 *
 * @param {unknown} error @param {boolean} isPrivate
 */
export function asSessionError(error, isPrivate) {
  if (error instanceof SessionError) return error;
  if (error instanceof DataError)
    return new SessionError("data", error.message, isPrivate ? PRIVATE_DETAIL : error.detail);
  if (error instanceof CheckError || error instanceof GraphError) {
    const message = `the data does not fit the model: ${error.message}`;
    return new SessionError("data", message, isPrivate ? PRIVATE_DETAIL : error.detail);
  }
  if (error instanceof DeclinedError) {
    const isHidden = isPrivate && error instanceof TooLittleDataError;
    return new SessionError("declined", error.message, isHidden ? PRIVATE_DETAIL : error.detail);
  }
  if (error instanceof UnusableError) return new SessionError("unusable", error.message, error.detail);
  if (error instanceof LoadError) return new SessionError("unavailable", error.message, error.detail);
  const text = error instanceof Error ? error.message : String(error);
  if (error instanceof OutOfMemoryError || NO_MEMORY.test(text)) {
    return new SessionError("memory", "the browser ran out of memory; close other pages", "it ran out of memory");
  }
  return new SessionError("internal", `an unforeseen error: ${text}`, "an unforeseen error; the page says more");
}
