/** Runs a model's frozen prefix, as ordinary inference with constant weights. */

import { Graph, named } from "./graph.js";

/**
 * @typedef {import("../arrays.js").NdArray} NdArray
 * @typedef {import("./backend.js").Backend} Backend
 */

/** It runs on the CPU, or on the GPU on which the suffix trains for as long as that GPU works. */
export class Prefix {
  #constants;
  #cpu;
  #wanted;
  #graph;

  /** @param {Graph} graph @param {import("./graph_file.js").GraphFile} file @param {Record<string, NdArray>} constants */
  constructor(graph, file, constants) {
    this.#graph = graph;
    this.#cpu = graph.backend;
    this.#wanted = graph.backend;
    this.#constants = constants;
    this.file = file;
    this.inputs = graph.inputs;
    this.outputs = graph.outputs;
  }

  /**
   * @param {Backend} cpu @param {import("./graph_file.js").GraphFile} file
   * @param {import("../manifest.js").Manifest} manifest @param {readonly (NdArray | null)[]} frozen
   */
  static async open(cpu, file, manifest, frozen) {
    const own = new Set(manifest.prefix?.constants);
    const constants = named(
      "f",
      frozen.map((array, index) => (own.has(index) ? array : null)),
    );
    return new Prefix(await Graph.open(cpu, file, constants), file, constants);
  }

  /** Run on the same kind of hardware as this backend from now on. @param {Backend} backend */
  follow(backend) {
    this.#wanted = backend.hasGpu ? backend : this.#cpu;
  }

  /**
   * Return the features of a batch, by name.
   * @param {Record<string, NdArray>} feeds @param {readonly string[]} outputs
   */
  async run(feeds, outputs = this.outputs) {
    const backend = this.#wanted;
    if (!backend.failure) {
      try {
        return await (await this.#graphOn(backend)).run(feeds, outputs);
      } catch (error) {
        if (!backend.failure) throw error;
      }
    }
    return (await this.#graphOn(this.#cpu)).run(feeds, outputs);
  }

  close() {
    return this.#graph.close();
  }

  /** @param {Backend} backend */
  async #graphOn(backend) {
    if (this.#graph.backend !== backend || this.#graph.isClosed) {
      await this.#graph.close();
      this.#graph = await Graph.open(backend, this.file, this.#constants);
    }
    return this.#graph;
  }
}
