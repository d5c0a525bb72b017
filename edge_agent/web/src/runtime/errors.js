/** The errors of the runtime, and the translation of ONNX Runtime's errors into messages for a person. */

/** A failure of the runtime. `detail` may go to the coordinator, as it never quotes the data. */
export class RuntimeError extends Error {
  /** @param {string} message @param {string} [detail] */
  constructor(message, detail = message) {
    super(message);
    this.detail = detail;
  }
}

/** This browser, or one of its backends, cannot train this bundle. Trying again will not help. */
export class UnusableError extends RuntimeError {}

/** The runtime's own files could not be fetched or started. Only a new worker can try again. */
export class LoadError extends RuntimeError {}

/** A graph could not be loaded or run. The message may quote values from the data. */
export class GraphError extends RuntimeError {}

/** A graph's own check has found a label or index out of range. The data is at fault. */
export class CheckError extends RuntimeError {}

/** The runtime could not allocate memory. Neither it nor the data is at fault. */
export class OutOfMemoryError extends RuntimeError {}

// How ONNX Runtime, C++, WebGPU and the browsers' JavaScript engines say that they have no memory.
const NO_MEMORY = /failed to allocate|bad_?alloc|out of (device )?memory|allocation failed|cannot enlarge memory/i;
// Export names a node whose job is to fail on bad data "check N: " and then the message for the person.
const FAILED_CHECK = /Name:'check \d+: (.*?)' Status Message/;

/** Return the `RuntimeError` that stands for anything that ONNX Runtime throws. @param {unknown} error */
export function explained(error) {
  if (error instanceof RuntimeError) return error;
  const text = String(error instanceof Error ? error.message : error).replace(/\s+/g, " ");
  const failedCheck = FAILED_CHECK.exec(text);
  if (failedCheck) return new CheckError(failedCheck[1], "the model cannot run on this device's data");
  if (NO_MEMORY.test(text)) {
    return new OutOfMemoryError("ONNX Runtime ran out of memory; close other pages, or use smaller batches");
  }
  return new GraphError(`ONNX Runtime failed: ${text}`, "ONNX Runtime could not run the model");
}
