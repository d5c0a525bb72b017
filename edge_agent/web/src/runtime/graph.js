/**
 * One loaded ONNX graph.
 *
 * A bundle's graphs name their inputs by a letter and a number: `d0`, `d1`, ... for the batch, `w` for the weights,
 * `m` for momentum, `f` for frozen tensors, and `p` for the parts of a loss.
 */

import { FATAL_ONLY, LOCATIONS } from "./api.js";
import { Scratch } from "./backend.js";
import { releaseAll, Value } from "./value.js";

/**
 * @typedef {import("../arrays.js").NdArray} NdArray
 * @typedef {import("./backend.js").Backend} Backend
 */

const ALL_OPTIMIZATIONS = 99;
const SEQUENTIAL = 0;
const FROZEN_INPUT = /^f\d+$/;

/**
 * Name the items as a graph names its inputs, such as w0, w1, ... Missing items are left out.
 * @template T @param {string} letter @param {readonly (T | null)[]} items @returns {Record<string, T>}
 */
export function named(letter, items) {
  return Object.fromEntries(items.flatMap((item, index) => (item ? [[`${letter}${index}`, item]] : [])));
}

/** Return the names of a session's inputs, and those of its outputs. @param {Backend} backend @param {number} session */
function namesOf(backend, session) {
  return backend.withScratch((scratch) => {
    const [inputs, outputs, name, metadata] = scratch.words(4);
    backend.succeeded(backend.api._OrtGetInputOutputCount(session, inputs, outputs));
    const names = Array.from({ length: backend.word(inputs) + backend.word(outputs) }, (_, index) => {
      backend.succeeded(backend.api._OrtGetInputOutputMetadata(session, index, name, metadata));
      const text = backend.api.UTF8ToString(backend.word(name));
      backend.api._OrtFree(backend.word(name));
      backend.api._OrtFree(backend.word(metadata));
      return text;
    });
    return [names.slice(0, backend.word(inputs)), names.slice(backend.word(inputs))];
  });
}

export class Graph {
  #session;
  #binding;
  #checks;
  #nameMemory;
  /** The address of each input's and output's name. @type {Record<string, number>} */ #names;
  /** What each input is bound to. On a GPU, to bind is to upload. @type {Map<string, Value>} */ #bound = new Map();
  /** The array that each frozen input was last given. @type {Map<string, NdArray>} */ #frozen = new Map();

  /** @param {Backend} backend @param {number} session @param {readonly string[]} checks */
  constructor(backend, session, checks) {
    this.backend = backend;
    this.#session = session;
    this.#checks = checks;
    this.#binding = backend.made(backend.api._OrtCreateBinding(session));
    const [inputs, outputs] = namesOf(backend, session);
    /** @type {readonly string[]} */ this.inputs = inputs;
    /** @type {readonly string[]} */ this.outputs = outputs;
    this.#nameMemory = new Scratch(backend);
    this.#names = Object.fromEntries([...inputs, ...outputs].map((name) => [name, this.#nameMemory.text(name)]));
  }

  /**
   * @param {Backend} backend @param {import("./graph_file.js").GraphFile} file
   * @param {Record<string, NdArray>} constants The tensors of which the file holds only the names.
   */
  static open(backend, file, constants = {}) {
    const { api } = backend;
    return backend.attempt(async (scratch) => {
      const options = backend.made(
        api._OrtCreateSessionOptions(ALL_OPTIMIZATIONS, false, false, SEQUENTIAL, false, 0, 0, FATAL_ONLY, 0, 0),
      );
      try {
        for (const [name, { data }] of Object.entries(constants)) {
          api.mountExternalData(name, new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
        }
        const session = await backend.createSession(scratch.copy(file.bytes), file.bytes.length, options);
        return new Graph(backend, session, file.checks);
      } finally {
        api.unmountExternalData();
        api._OrtReleaseSessionOptions(options);
      }
    });
  }

  /**
   * Return new arrays with the `outputs`, by name. Feeds that the graph does not read are ignored.
   * @param {Record<string, NdArray | Value>} feeds See `runInPlace`. @param {readonly string[]} outputs
   * @returns {Promise<Record<string, NdArray>>}
   */
  async run(feeds, outputs = this.outputs) {
    const values = await this.runInPlace(feeds, outputs);
    try {
      return await this.read(values);
    } finally {
      releaseAll(values);
    }
  }

  /**
   * Run the graph, and return `outputs` that ONNX Runtime still holds. The caller must release them.
   *
   * An array among the `feeds` is copied for this run. A frozen tensor is copied only when it is first given, and all
   * graphs share that copy, so it must never change. Nor may a `Value`, once it has been fed.
   *
   * @param {Record<string, NdArray | Value>} feeds @param {readonly string[]} outputs
   * @param {(name: string) => boolean} mayStayOnGpu Such an output can be fed or read, but has no `view`.
   * @returns {Promise<Record<string, Value>>}
   */
  runInPlace(feeds, outputs, mayStayOnGpu = () => false) {
    const { backend } = this;
    const wanted = [...new Set(outputs)].map((name) => ({ name, isOnGpu: backend.hasGpu && mayStayOnGpu(name) }));
    return backend.attempt(async (scratch) => {
      if (this.isClosed) throw new Error("the graph has been closed");
      /** @type {Record<string, Value>} */
      const copies = {};
      try {
        for (const name of this.inputs) await this.#bindInput(name, feeds[name], copies);
        for (const { name, isOnGpu } of wanted) {
          if (!this.outputs.includes(name)) throw new Error(`the graph has no output ${name}`);
          const location = isOnGpu ? LOCATIONS.gpu : LOCATIONS.heap;
          backend.succeeded(backend.api._OrtBindOutput(this.#binding, this.#names[name], 0, location));
        }
        const [handles] = scratch.words(wanted.length);
        backend.succeeded(
          await backend.api._OrtRunWithBinding(
            this.#session,
            this.#binding,
            wanted.length,
            handles,
            backend.runOptions,
          ),
        );
        const values = wanted.map(({ name, isOnGpu }, index) => [
          name,
          new Value(backend, backend.word(handles, index), { gpuSession: isOnGpu ? this.#session : 0 }),
        ]);
        return Object.fromEntries(values);
      } finally {
        backend.api._OrtClearBoundOutputs(this.#binding);
        releaseAll(copies);
      }
    }, this.#checks);
  }

  /** Return a copy of each value. @param {Record<string, Value>} values @returns {Promise<Record<string, NdArray>>} */
  read(values) {
    return this.backend.attempt(async () => {
      const arrays = Object.entries(values).map(async ([name, value]) => [name, await value.read()]);
      return Object.fromEntries(await Promise.all(arrays));
    });
  }

  get isClosed() {
    return this.#session === 0;
  }

  async close() {
    if (this.isClosed || this.backend.failure) return;
    this.backend.api._OrtReleaseBinding(this.#binding);
    this.backend.releaseSession(this.#session);
    this.#session = 0;
    this.#nameMemory.free();
    for (const name of [...this.#frozen.keys()]) this.#dropFrozen(name);
  }

  /** @param {string} name @param {NdArray | Value | undefined} feed @param {Record<string, Value>} copies */
  async #bindInput(name, feed, copies) {
    if (!feed) throw new Error(`the graph's input ${name} is missing`);
    let value;
    if (feed instanceof Value) {
      value = feed;
    } else if (FROZEN_INPUT.test(name)) {
      value = this.#frozenValue(name, feed);
    } else {
      value = Value.of(this.backend, feed);
      copies[name] = value;
    }
    if (this.#bound.get(name) === value) return;
    this.backend.succeeded(await this.backend.api._OrtBindInput(this.#binding, this.#names[name], value.handle));
    this.#bound.set(name, value);
  }

  /** Return the shared copy of a frozen tensor. @param {string} name @param {NdArray} array */
  #frozenValue(name, array) {
    const isNew = this.#frozen.get(name) !== array;
    if (isNew) this.#dropFrozen(name);
    const shared = this.backend.frozen.get(array) ?? { value: Value.of(this.backend, array), users: 0 };
    if (isNew) {
      shared.users += 1;
      this.backend.frozen.set(array, shared);
      this.#frozen.set(name, array);
    }
    return shared.value;
  }

  /** Stop using a frozen input's copy, and free it if no other input uses it. @param {string} name */
  #dropFrozen(name) {
    const array = this.#frozen.get(name);
    const shared = array && this.backend.frozen.get(array);
    this.#frozen.delete(name);
    if (!shared) return;
    shared.users -= 1;
    if (shared.users === 0) {
      shared.value.release();
      this.backend.frozen.delete(array);
    }
  }
}
