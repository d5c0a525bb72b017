/**
 * One loaded ONNX graph.
 *
 * A bundle's graphs name their inputs by a letter and a number: `d0`, `d1`, ... for the batch, `w` for the weights,
 * `m` for momentum, `f` for frozen tensors, and `p` for the parts of a loss.
 */

import { explained } from "./errors.js";

/**
 * @typedef {import("../arrays.js").NdArray} NdArray
 * @typedef {typeof import("onnxruntime-web")} Ort
 * @typedef {import("onnxruntime-web").InferenceSession} Session
 * @typedef {"wasm" | "webgpu"} Backend
 */

/**
 * Name the items as a graph names its inputs, such as w0, w1, ... Missing items are left out.
 * @template T @param {string} letter @param {readonly (T | null)[]} items @returns {Record<string, T>}
 */
export function named(letter, items) {
  return Object.fromEntries(items.flatMap((item, index) => (item ? [[`${letter}${index}`, item]] : [])));
}

export class Graph {
  #ort;
  #session;

  /** @param {Ort} ort @param {Session} session */
  constructor(ort, session) {
    this.#ort = ort;
    this.#session = session;
    this.inputs = session.inputNames;
    this.outputs = session.outputNames;
  }

  /**
   * @param {Ort} ort @param {Uint8Array} bytes @param {Backend} backend
   * @param {Record<string, NdArray>} constants The tensors of which the file holds only the names.
   */
  static async open(ort, bytes, backend, constants = {}) {
    const externalData = Object.entries(constants).map(([path, { data }]) => ({
      path,
      data: new Uint8Array(data.buffer, data.byteOffset, data.byteLength),
    }));
    try {
      const options = { executionProviders: [backend], externalData, logSeverityLevel: /** @type {const} */ (4) };
      return new Graph(ort, await ort.InferenceSession.create(bytes, options));
    } catch (error) {
      throw explained(error);
    }
  }

  /**
   * Return new arrays with the `outputs`, by name. Feeds that the graph does not read are ignored.
   * @param {Record<string, NdArray>} feeds @param {readonly string[]} outputs
   * @returns {Promise<Record<string, NdArray>>}
   */
  async run(feeds, outputs = this.outputs) {
    try {
      const given = this.inputs.filter((name) => name in feeds);
      const tensors = given.map((name) => [
        name,
        new this.#ort.Tensor(feeds[name].dtype, feeds[name].data, feeds[name].shape),
      ]);
      const results = await this.#session.run(Object.fromEntries(tensors), outputs, { logSeverityLevel: 4 });
      const arrays = Object.entries(results).map(([name, { type, dims, data }]) => [
        name,
        { dtype: type, shape: [...dims], data },
      ]);
      return Object.fromEntries(arrays);
    } catch (error) {
      throw explained(error);
    }
  }

  async close() {
    await this.#session.release();
  }
}
