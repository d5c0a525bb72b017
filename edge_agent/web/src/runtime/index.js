/** The library's layer over onnxruntime-web: it loads the runtime, opens graphs, and hands out trainers. */

import { Graph, named } from "./graph.js";
import { Trainer } from "./trainer.js";

export { CheckError, GraphError, LoadError, OutOfMemoryError, RuntimeError, UnusableError } from "./errors.js";
export { Graph, named, Trainer };

/**
 * @typedef {import("../arrays.js").NdArray} NdArray
 * @typedef {object} Model What a trainer is made from.
 * @property {import("../manifest.js").Manifest} manifest That of the whole model.
 * @property {import("../manifest.js").StepKind} kind
 * @property {Uint8Array} graph The training graph of that kind, or with `prefix` its suffix.
 * @property {readonly (NdArray | null)[]} frozen Null for a tensor that no graph reads.
 * @property {Graph} [prefix] From `openPrefix`. A step then takes its features in place of the inputs.
 */

export class Runtime {
  #ort;

  /** @param {import("./graph.js").Ort} ort @param {number} threads */
  constructor(ort, threads) {
    this.#ort = ort;
    this.threads = threads;
  }

  /** @param {{runtimeUrl: string, threads?: number, gpu?: "auto" | "off" | "any"}} options */
  static async load({ runtimeUrl, threads = 1 }) {
    /** @type {import("./graph.js").Ort} */
    const ort = await import(/* @vite-ignore */ /* webpackIgnore: true */ new URL("ort.wasm.min.mjs", runtimeUrl).href);
    ort.env.wasm.numThreads = threads;
    ort.env.logLevel = "fatal";
    return new Runtime(ort, threads);
  }

  /** Load a graph on WebAssembly, from its file's bytes or from Base64. @param {Uint8Array | string} graph */
  async open(graph) {
    const bytes = typeof graph === "string" ? Uint8Array.from(atob(graph), (char) => char.charCodeAt(0)) : graph;
    return Graph.open(this.#ort, bytes, "wasm");
  }

  /**
   * Load `prefix.onnx`, whose file holds only the names of its weights.
   * @param {Uint8Array} graph @param {import("../manifest.js").Manifest} manifest
   * @param {readonly (NdArray | null)[]} frozen
   */
  async openPrefix(graph, manifest, frozen) {
    const constants = frozen.map((array, index) => (manifest.prefix?.constants.includes(index) ? array : null));
    return Graph.open(this.#ort, graph, "wasm", named("f", constants));
  }

  /**
   * Return what `use` returns when it is given a trainer of the model.
   * @template T @param {Model} model @param {(trainer: Trainer) => Promise<T>} use @returns {Promise<T>}
   */
  async withTrainer(model, use) {
    const trainer = new Trainer(await this.open(model.graph), model.manifest, model.frozen, "web/wasm");
    try {
      return await use(trainer);
    } finally {
      await trainer.close();
    }
  }
}
