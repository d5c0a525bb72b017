/** One instance of ONNX Runtime that runs graphs on the CPU, and the means to call its C API. */

import { FATAL_ONLY } from "./api.js";
import { explained, OutOfMemoryError } from "./errors.js";

/** @typedef {import("./builds.js").Api} Api */

const WORD_BYTES = 4; // of a pointer or a size

/** The memory that the arguments of a few calls take. `free` gives all of it back. */
export class Scratch {
  #backend;
  /** @type {number[]} */ #pointers = [];

  /** @param {Backend} backend */
  constructor(backend) {
    this.#backend = backend;
  }

  /** Copy an array into the heap, and return its address. @param {ArrayBufferView} array */
  copy(array) {
    const pointer = this.#backend.copyIn(array);
    this.#pointers.push(pointer);
    return pointer;
  }

  /** Return the address of a C string. @param {string} text */
  text(text) {
    return this.copy(new TextEncoder().encode(`${text}\0`));
  }

  /** Return the addresses of `count` adjacent words, for a call to write its results to. @param {number} count */
  words(count) {
    const first = this.copy(new Uint32Array(count));
    return Array.from({ length: count }, (_, index) => first + index * WORD_BYTES);
  }

  free() {
    for (const pointer of this.#pointers.splice(0)) this.#backend.api._free(pointer);
  }
}

export class Backend {
  /** The runtime and backend, as a session's log names them. */
  label = "web/wasm";
  /** Whether a run can leave its outputs on a GPU. */
  hasGpu = false;
  /** Why this instance must not be called any more, which happens only with a GPU. @type {Error | null} */
  failure = null;
  /**
   * The copies of frozen tensors that this instance's graphs share, by the arrays that they were made from.
   * @type {Map<import("../arrays.js").NdArray, {value: import("./value.js").Value, users: number}>}
   */
  frozen = new Map();

  /** @param {Api} api @param {number} threads */
  constructor(api, threads) {
    this.api = api;
    this.succeeded(api._OrtInit(threads, FATAL_ONLY));
    this.runOptions = this.made(api._OrtCreateRunOptions(FATAL_ONLY, 0, false, 0));
  }

  /** Return a view of the heap. It is valid until its memory is freed. @param {number} pointer @param {number} size */
  bytesAt(pointer, size) {
    this.api.getValue(0, "i32"); // this renews HEAPU8 if another thread has grown the heap
    return this.api.HEAPU8.subarray(pointer, pointer + size);
  }

  /** Return the pointer or size at an address, or that at `index` of an array there. @param {number} pointer */
  word(pointer, index = 0) {
    return this.api.getValue(pointer + index * WORD_BYTES, "i32") >>> 0;
  }

  /** Copy an array into new memory of the heap, and return its address. @param {ArrayBufferView} array */
  copyIn({ buffer, byteOffset, byteLength }) {
    const pointer = this.api._malloc(Math.max(byteLength, 1)) >>> 0;
    if (!pointer) throw new OutOfMemoryError();
    this.bytesAt(pointer, byteLength).set(new Uint8Array(buffer, byteOffset, byteLength));
    return pointer;
  }

  /** Return what `use` returns, and then free its scratch memory. @template T @param {(scratch: Scratch) => T} use */
  withScratch(use) {
    const scratch = new Scratch(this);
    try {
      return use(scratch);
    } finally {
      scratch.free();
    }
  }

  /** Throw ONNX Runtime's last error unless a call's status is 0. @param {number} status */
  succeeded(status) {
    if (status === 0) return;
    throw this.withScratch((scratch) => {
      const [code, message] = scratch.words(2);
      this.api._OrtGetLastError(code, message);
      return new Error(this.api.UTF8ToString(this.word(message)));
    });
  }

  /** Return the handle that a call has made, or throw its error. @param {number} handle */
  made(handle) {
    if (!handle) this.succeeded(1);
    return handle >>> 0;
  }

  /**
   * Return what `work` returns. Whatever it throws becomes a `RuntimeError`.
   * @template T @param {(scratch: Scratch) => Promise<T>} work
   * @param {readonly string[]} checks The messages of the graph's checks of its data.
   */
  async attempt(work, checks = []) {
    const scratch = new Scratch(this);
    try {
      return await work(scratch);
    } catch (error) {
      throw explained(error, checks);
    } finally {
      scratch.free();
    }
  }

  /** Return the handle of a new session. @param {number} file @param {number} size @param {number} options */
  async createSession(file, size, options) {
    return this.made(await this.api._OrtCreateSession(file, size, options));
  }

  /** @param {number} session */
  releaseSession(session) {
    this.api._OrtReleaseSession(session);
  }

  /**
   * Return a copy of the bytes of a tensor that a session has left on the GPU.
   * @param {number} _buffer @param {number} _size @param {number} _session @returns {Promise<ArrayBuffer>}
   */
  async download(_buffer, _size, _session) {
    throw new Error("this backend has no GPU");
  }
}
