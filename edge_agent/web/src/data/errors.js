/**
 * The errors that a device's data can cause.
 *
 * `message` is for the device's owner, and may quote the data. `detail` is for the coordinator, and never does.
 */

/** Replaces a `detail` under privacy terms, where the coordinator may not even learn what is wrong with the data. */
export const PRIVATE_DETAIL = "it cannot use its data for this task; the page says why";

/** The data cannot be read, or does not fit the model. */
export class DataError extends Error {
  name = "DataError";
  detail = "its data does not fit the model; the page says why";
}

/** The task asks for something that this device will not do, such as an update from fewer rows than its floor. */
export class DeclinedError extends Error {
  name = "DeclinedError";

  /** @param {string} message @param {string} detail */
  constructor(message, detail) {
    super(message);
    this.detail = detail;
  }
}

/** The device's data is below the row floor, whatever the task asks for. */
export class TooLittleDataError extends DeclinedError {
  name = "TooLittleDataError";
}

/** Return the error for data that is sound, but not what the model takes. @param {string} cause @param {string} fix */
export function misfit(cause, fix) {
  return new DataError(`The data does not fit the model: ${cause}. ${fix}.`);
}

/** Cut a text from the user's data to a length that suits a message. @param {string} text */
export function shortened(text, maxLength = 200) {
  return text.length > maxLength ? `${text.slice(0, maxLength)}…` : text;
}

/** Tell the device's owner of the photos that were left out. @param {import("./types.js").Skipped[]} skipped */
export function describeSkipped([first, ...others]) {
  const which = others.length ? `and ${others.length} more are` : "is";
  return `Photo ${first.index + 1} ${which} left out. ${first.cause}`;
}
