/**
 * The main thread's handle on the worker that trains and predicts. The worker does no network or storage I/O of its
 * own, apart from loading the runtime: it is given a job's files, and gives its results back.
 */

import { withoutProxies } from "./data/examples.js";
import { asSessionError, SessionError } from "./training/errors.js";
import { defaultMemoryBytes, MAX_MEMORY_BYTES } from "./training/memory.js";
import { screen } from "./training/screening.js";

export { filesNeeded, predictionFiles } from "./training/files.js";
export { CAPABILITIES } from "./training/screening.js";
export { SessionError };

/**
 * @import {Manifest} from "./manifest.js"
 * @import {Assign} from "./protocol/types.js"
 * @import {FailureKind, FromWorker, Job, PredictionRequest, Progress, RuntimeSettings, SessionRequest, SessionResult,
 *   ToWorker} from "./training/types.js"
 */

const CANCEL_WITHIN_MS = 1000; // a worker that is still in the same step by then is terminated
const KEEP_IDLE_MS = 600_000; // WebAssembly gives no memory back until its worker ends
const SHARE_AFTER_FAILURE = 0.6; // after a failed allocation, that model's next session plans for this share
/** After these failures the worker is not trusted again. @type {FailureKind[]} */
const NEEDS_NEW_WORKER = ["unavailable", "memory", "crashed", "internal"];

export class Engine {
  #settings;
  #memoryBytes;
  /** What is left of `#memoryBytes` for the manifests with these hashes. @type {Map<string, number>} */
  #loweredBytes = new Map();
  /** @type {Worker | null} */ #worker = null;
  /** Settles when the worker has finished with every job so far. @type {Promise<unknown>} */
  #queue = Promise.resolve();
  #closing = new AbortController();
  /** @type {ReturnType<typeof setTimeout> | undefined} */ #idleTimer;

  /**
   * @param {Omit<RuntimeSettings, "runtimeUrl"> & {runtimeUrl: string | URL, memoryBytes?: number | null}} options
   *   `runtimeUrl` is the folder of onnxruntime-web's files, and `memoryBytes` the most that a session may take.
   */
  constructor({ runtimeUrl, threads, gpu, memoryBytes }) {
    const folder = new URL(runtimeUrl, globalThis.document?.baseURI ?? globalThis.location?.href).href;
    this.#settings = { runtimeUrl: folder.endsWith("/") ? folder : `${folder}/`, threads, gpu };
    const deviceGib = /** @type {{deviceMemory?: number} | undefined} */ (globalThis.navigator)?.deviceMemory;
    this.#memoryBytes = Math.min(memoryBytes ?? defaultMemoryBytes(deviceGib), MAX_MEMORY_BYTES);
  }

  /**
   * Throw `SessionError` if the session is sure to fail or to be declined, which spares the download of its model.
   *
   * @param {Assign} assign @param {Manifest} manifest @param {number} minRows
   */
  screen(assign, manifest, minRows) {
    try {
      screen(assign, manifest, minRows, this.#memoryFor(assign));
    } catch (error) {
      throw asSessionError(error, Boolean(assign.privacy));
    }
  }

  /**
   * Compute a session. It rejects with a `SessionError`, or at once with the signal's reason if that aborts.
   *
   * @param {SessionRequest} request @param {(progress: Progress) => void} [onProgress] @param {AbortSignal} [signal]
   * @returns {Promise<SessionResult>}
   */
  async run(request, onProgress, signal) {
    const { assign } = request;
    const memoryBytes = this.#memoryFor(assign);
    try {
      const result = await this.#submit({ kind: "session", request }, memoryBytes, onProgress, signal);
      return /** @type {SessionResult} */ (result);
    } catch (error) {
      if (error instanceof SessionError && error.kind === "memory") {
        this.#loweredBytes.set(assign.manifest.sha256, SHARE_AFTER_FAILURE * memoryBytes);
      }
      throw error;
    }
  }

  /** Return a prediction for each example, after any job that is under way. @param {PredictionRequest} request @param {AbortSignal} [signal] */
  async predict(request, signal) {
    const rows = await this.#submit({ kind: "prediction", request }, this.#memoryBytes, undefined, signal);
    return /** @type {Awaited<ReturnType<typeof import("./prediction/predict.js").predict>>} */ (rows);
  }

  /** Abort every job, and free the worker with all its data. A later job starts a new one. */
  close() {
    this.#closing.abort();
    this.#closing = new AbortController();
    this.#endWorker();
  }

  /** @param {Assign} assign */
  #memoryFor(assign) {
    return this.#loweredBytes.get(assign.manifest.sha256) ?? this.#memoryBytes;
  }

  /**
   * Queue a job. The caller hears of an abort at once, but the next job waits until the worker has stopped.
   *
   * @param {Job} job @param {number} memoryBytes @param {((progress: Progress) => void) | undefined} onProgress
   * @param {AbortSignal | undefined} signal
   */
  #submit(job, memoryBytes, onProgress, signal) {
    const closing = this.#closing.signal;
    const signals = signal ? [signal, closing] : [closing];
    const listening = new AbortController();
    return new Promise((resolve, reject) => {
      for (const each of signals) {
        each.throwIfAborted();
        each.addEventListener("abort", () => reject(each.reason), { signal: listening.signal });
      }
      const request = { ...job.request, examples: withoutProxies(job.request.examples) };
      const message = /** @type {ToWorker} */ ({ ...job, request, settings: { ...this.#settings, memoryBytes } });
      this.#queue = this.#queue
        .then(() => (signals.some((each) => each.aborted) ? null : this.#exchange(message, onProgress, signal)))
        .then(resolve, reject);
    }).finally(() => listening.abort());
  }

  /**
   * Give the worker a job, and settle once it has finished with it or has been ended.
   *
   * @param {ToWorker} message @param {((progress: Progress) => void) | undefined} onProgress
   * @param {AbortSignal | undefined} signal
   */
  async #exchange(message, onProgress, signal) {
    clearTimeout(this.#idleTimer);
    const listening = new AbortController();
    const options = { signal: listening.signal };
    /** @type {ReturnType<typeof setTimeout> | undefined} */
    let cancelTimer;
    try {
      const worker = this.#worker ?? this.#startWorker();
      return await new Promise((resolve, reject) => {
        const hear = (/** @type {MessageEvent<FromWorker>} */ { data }) => {
          if (data.kind === "result") resolve(data.result);
          else if (data.kind === "cancelled") resolve(null);
          else if (data.kind === "failure")
            reject(new SessionError(data.failure.kind, data.failure.message, data.failure.detail));
          else if (!signal?.aborted) onProgress?.(data.progress);
        };
        const crash = () => reject(new SessionError("crashed", "the browser's worker stopped, or could not start"));
        const cancel = () => {
          worker.postMessage({ kind: "cancel" });
          cancelTimer = setTimeout(crash, CANCEL_WITHIN_MS);
        };
        worker.addEventListener("message", hear, options);
        worker.addEventListener("error", crash, options);
        worker.addEventListener("messageerror", crash, options);
        signal?.addEventListener("abort", cancel, options);
        this.#closing.signal.addEventListener("abort", () => resolve(null), options);
        worker.postMessage(message);
      });
    } catch (cause) {
      const error = asSessionError(cause, false);
      if (NEEDS_NEW_WORKER.includes(error.kind)) this.#endWorker();
      throw error;
    } finally {
      listening.abort();
      clearTimeout(cancelTimer);
      if (this.#worker) this.#idleTimer = setTimeout(() => this.#endWorker(), KEEP_IDLE_MS);
    }
  }

  #startWorker() {
    const worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
    // A worker can also die between two jobs.
    worker.addEventListener("error", () => {
      if (this.#worker === worker) this.#endWorker();
    });
    this.#worker = worker;
    return worker;
  }

  #endWorker() {
    clearTimeout(this.#idleTimer);
    this.#worker?.terminate();
    this.#worker = null;
  }
}
