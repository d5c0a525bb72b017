/**
 * Runs graphs on WebGPU.
 *
 * The GPU has an instance of ONNX Runtime to itself. A lost device can leave an instance stuck in the middle of a call,
 * so after any failure the whole instance is dropped, and the graphs on the CPU are not affected.
 */

import { Backend } from "./backend.js";
import { CheckError, GraphError } from "./errors.js";

/** @typedef {"auto" | "off" | "any"} GpuChoice "any" also takes a GPU that is emulated in software. */

const PROVIDER = "WebGpuExecutionProvider";
const SOFTWARE = /swiftshader|llvmpipe|lavapipe|softpipe|basic render|\bwarp\b/i;

/** Return whether an adapter runs on the CPU, far more slowly than WebAssembly. @param {GPUAdapter} adapter */
export function isSoftware(adapter) {
  const { isFallbackAdapter, architecture, device, description } = adapter.info ?? {};
  const olderFlag = "isFallbackAdapter" in adapter && adapter.isFallbackAdapter;
  return Boolean(isFallbackAdapter || olderFlag) || SOFTWARE.test(`${architecture} ${device} ${description}`);
}

/** Return whether this browser has a GPU that ONNX Runtime may use. @param {GpuChoice} choice */
export async function hasUsableGpu(choice) {
  if (choice === "off" || !globalThis.navigator?.gpu || !globalThis.WebAssembly || !("Suspending" in WebAssembly)) {
    return false;
  }
  // ONNX Runtime asks for its adapter in this way.
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" }).catch(() => null);
  return adapter !== null && (choice === "any" || !isSoftware(adapter));
}

export class GpuBackend extends Backend {
  label = "web/webgpu";
  hasGpu = true;
  /** @type {GPUDevice | null} */ #device = null;
  #sessions = 0;
  /** Ends each call that is waiting for the GPU. @type {Set<(error: Error) => void>} */ #waiting = new Set();

  /** @param {import("./builds.js").Api} api */
  constructor(api) {
    super(api, 1);
    api.webgpuInit((device) => this.#watch(device));
  }

  /** Give the GPU's memory back, and make the current call and all later ones throw. @param {Error} failure */
  abandon(failure) {
    this.failure ??= failure;
    for (const reject of this.#waiting) reject(this.failure);
    this.#device?.destroy();
  }

  /**
   * @template T @param {(scratch: import("./backend.js").Scratch) => Promise<T>} work
   * @param {readonly string[]} checks @returns {Promise<T>}
   */
  async attempt(work, checks = []) {
    if (this.failure) throw this.failure;
    let end = (/** @type {Error} */ _error) => {};
    try {
      return await new Promise((resolve, reject) => {
        end = reject;
        this.#waiting.add(end);
        super.attempt(work, checks).then(resolve, reject);
      });
    } catch (error) {
      if (!(error instanceof CheckError)) this.abandon(/** @type {Error} */ (error));
      throw error;
    } finally {
      this.#waiting.delete(end);
    }
  }

  /** @param {number} file @param {number} size @param {number} options */
  async createSession(file, size, options) {
    const { api } = this;
    api.webgpuRegisterDevice();
    this.succeeded(await api._OrtAppendExecutionProviderV2(options, this.#provider(), 1, 0, 0, 0));
    const session = await super.createSession(file, size, options);
    api.webgpuOnCreateSession(session);
    this.#sessions += 1;
    return session;
  }

  /** @param {number} session */
  releaseSession(session) {
    this.#sessions -= 1;
    // ONNX Runtime destroys the device with its last session, which is no failure, and asks for a new one later.
    if (this.#sessions === 0) this.#device = null;
    this.api.webgpuOnReleaseSession(session);
    super.releaseSession(session);
  }

  /** @param {number} buffer @param {number} size @param {number} session */
  download(buffer, size, session) {
    return this.api.webgpuCreateDownloader(this.api.webgpuGetBuffer(buffer), size, session)();
  }

  /** Return the address of WebGPU's entry in ONNX Runtime's list of devices. */
  #provider() {
    return this.withScratch((scratch) => {
      const [list, count] = scratch.words(2);
      this.succeeded(this.api._OrtGetEpDevices(list, count));
      for (let index = 0; index < this.word(count); index++) {
        const name = this.api._OrtEpDevice_EpName(this.word(this.word(list), index));
        if (this.api.UTF8ToString(name) === PROVIDER) return this.word(list) + index * Uint32Array.BYTES_PER_ELEMENT;
      }
      throw new Error("it has no provider for WebGPU");
    });
  }

  /** @param {GPUDevice} device */
  #watch(device) {
    if (device === this.#device) return;
    this.#device = device;
    const fail = (/** @type {string} */ what, /** @type {string} */ cause) => {
      if (device === this.#device) this.abandon(new GraphError(`${what}: ${cause}`, what));
    };
    device.lost.then(({ message }) => fail("the GPU was lost", message));
    // After an error, such as a buffer that is too large, WebGPU skips the commands that are affected and goes on.
    device.addEventListener("uncapturederror", ({ error }) => fail("the GPU failed", error.message));
  }
}
