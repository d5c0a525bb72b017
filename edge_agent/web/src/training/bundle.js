/** A bundle in the worker. Its files and graphs are loaded on first use, and kept from one session to the next. */

import { FROZEN_FILE, graphFile, PREFIX_GRAPH, splitTensors } from "../manifest.js";
import { FeatureCache } from "./feature_cache.js";
import { fileToRun } from "./files.js";
import { readContent } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Manifest, StepKind} from "../manifest.js"
 * @import {Graph, Prefix, Runtime, Trainer} from "../runtime/index.js"
 * @import {Files} from "./types.js"
 */

export class Bundle {
  /** The files of the current job. @type {Files} */
  files = {};
  features = new FeatureCache();
  #runtime;
  /** @type {Map<string, Graph | Prefix>} */ #graphs = new Map();
  /** @type {Map<StepKind, Uint8Array>} */ #trainingGraphs = new Map();
  /** @type {(NdArray | null)[] | null} */ #frozen = null;

  /** @param {Runtime} runtime @param {Manifest} manifest */
  constructor(runtime, manifest) {
    this.#runtime = runtime;
    this.manifest = manifest;
  }

  /** Return the frozen tensors, with null for one that no graph reads. */
  async frozen() {
    this.#frozen ??= await this.#readFrozen();
    return this.#frozen;
  }

  /** Return the graph in the bundle's file `name`. @param {string} name */
  graph(name) {
    return this.#kept(name, async () => this.#runtime.open(await this.#readFile(name)));
  }

  /** Return a small graph that the manifest holds. @param {string} base64 */
  inlineGraph(base64) {
    return this.#kept(base64, () => this.#runtime.open(base64));
  }

  /** Return the graph of the frozen prefix. */
  prefix() {
    return this.#kept(PREFIX_GRAPH, async () =>
      this.#runtime.openPrefix(await this.#readFile(PREFIX_GRAPH), this.manifest, await this.frozen()),
    );
  }

  /**
   * Return what `use` returns when it is given a trainer. If a GPU fails midway, `use` is called again.
   *
   * @template T @param {StepKind} kind @param {(trainer: Trainer) => Promise<T>} use
   */
  async withTrainer(kind, use) {
    const { manifest } = this;
    const graph = this.#trainingGraphs.get(kind) ?? (await this.#readFile(fileToRun(manifest, graphFile(kind))));
    this.#trainingGraphs.set(kind, graph);
    const prefix = manifest.prefix ? await this.prefix() : undefined;
    return this.#runtime.withTrainer({ manifest, kind, graph, frozen: await this.frozen(), prefix }, use);
  }

  async close() {
    for (const graph of this.#graphs.values()) await graph.close();
  }

  /** @template {Graph | Prefix} T @param {string} key @param {() => Promise<T>} open */
  async #kept(key, open) {
    const graph = /** @type {T | undefined} */ (this.#graphs.get(key)) ?? (await open());
    this.#graphs.set(key, graph);
    return graph;
  }

  /** @param {string} name */
  #readFile(name) {
    return this.#read(this.manifest.files[name].sha256);
  }

  /** @param {string} sha256 */
  #read(sha256) {
    if (!(sha256 in this.files)) throw new Error(`the model's file ${sha256} was not given`);
    return readContent(this.files[sha256]);
  }

  async #readFrozen() {
    const { frozen, frozen_hashes } = this.manifest;
    if (frozen.length && !frozen_hashes.length) return splitTensors(frozen, await this.#readFile(FROZEN_FILE));
    const arrays = [];
    for (const [index, sha256] of frozen_hashes.entries()) {
      arrays.push(sha256 ? splitTensors([frozen[index]], await this.#read(sha256))[0] : null);
    }
    return arrays;
  }
}
