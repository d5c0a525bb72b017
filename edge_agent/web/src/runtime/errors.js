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

/** The runtime's own files could not be loaded. A browser remembers a failed import, so try in a new worker. */
export class LoadError extends RuntimeError {}

/** A graph could not be loaded or run. The message may quote values from the data. */
export class GraphError extends RuntimeError {}

/** A graph's own check has found a label or index out of range. The data is at fault. */
export class CheckError extends RuntimeError {}

/** The runtime could not allocate memory. Neither it nor the data is at fault. */
export class OutOfMemoryError extends RuntimeError {
  constructor() {
    super("ONNX Runtime ran out of memory; close other pages, or use smaller batches");
  }
}

// How ONNX Runtime, C++, WebGPU and the browsers' JavaScript engines say that they have no memory.
const NO_MEMORY = /failed to allocate|bad_?alloc|out of (device )?memory|allocation failed|cannot enlarge memory/i;
// A check is a node that fails on bad data, by reshaping one value to several. Its name has the message for the person.
const NAMED_CHECK = /Name:'check \d+: (.*?)' Status Message/;
const SOME_CHECK = /cannot be reshaped .*Input shape:\{1\}, requested shape:\{\d+\}/;

/**
 * Return the `RuntimeError` that stands for anything that ONNX Runtime throws.
 * @param {unknown} error
 * @param {readonly string[]} checks The messages of the graph's checks, as the plain build names no failing node.
 */
export function explained(error, checks = []) {
  if (error instanceof RuntimeError) return error;
  const text = String(error instanceof Error ? error.message : error).replace(/\s+/g, " ");
  const cause = NAMED_CHECK.exec(text)?.[1] ?? (SOME_CHECK.test(text) && eitherOf(checks));
  if (cause) return new CheckError(cause, "the model cannot run on this device's data");
  if (NO_MEMORY.test(text)) return new OutOfMemoryError();
  // A trap leaves the instance in an unknown state, so it is no fault of one graph: its worker should be replaced.
  if (error instanceof WebAssembly.RuntimeError) {
    return new RuntimeError(`ONNX Runtime crashed: ${text}`, "ONNX Runtime crashed");
  }
  return new GraphError(`ONNX Runtime failed: ${text}`, "ONNX Runtime could not run the model");
}

/** Join messages of the form "cause; fix" that have the same fix. @param {readonly string[]} messages */
function eitherOf(messages) {
  const causes = messages.slice(0, -1).map((message) => message.replace(/;[^;]*$/, ""));
  return [...causes, ...messages.slice(-1)].join(", or ");
}
