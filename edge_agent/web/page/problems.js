/** Puts errors into plain words. */

/** The library's errors are plain already, but those of the browser's storage are not. @param {unknown} error */
export function explain(error) {
  if (!(error instanceof Error)) return "Something went wrong. Reload the page.";
  switch (error.name) {
    case "QuotaExceededError":
      return "This browser's storage is full. Free some space on the device, then try again.";
    case "SecurityError":
    case "InvalidStateError":
    case "UnknownError":
      return "This browser does not let the page store data. Allow site data for it, or leave private browsing.";
    case "NotReadableError":
    case "NotFoundError":
      return "The file can no longer be read. Choose it again.";
    default:
      return error.message;
  }
}
