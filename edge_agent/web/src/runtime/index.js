/**
 * The library's layer over onnxruntime-web: it opens graphs, and hands out trainers that have passed their checks.
 *
 * Theory of operation. The package's JavaScript interface copies every input into the WebAssembly heap and every output
 * out of it, which for a training step is the whole model. So this layer calls the C API that its modules export
 * (`backend.js`, `graph.js`, `value.js`), and the weights, momentum and frozen tensors stay where they are used.
 *
 * A browser downloads one of two builds (`builds.js`): that with WebGPU if it has a GPU and the model suits that build,
 * and otherwise the plain one. Training runs on the GPU if the known answer comes out right there, and on the CPU if it
 * does not, or if the GPU fails later. Scoring and prediction run on the CPU.
 *
 * Calls must not overlap.
 */

import { FROZEN_FILE, graphFile } from "../manifest.js";
import { ONNX_TYPES } from "./api.js";
import { Backend } from "./backend.js";
import { loadBuild } from "./builds.js";
import { CheckError, GraphError, UnusableError } from "./errors.js";
import { GpuBackend, hasUsableGpu } from "./gpu.js";
import { Graph, named } from "./graph.js";
import { readGraphFile } from "./graph_file.js";
import { findIntegerFault } from "./integer_check.js";
import { findError, solve } from "./known_answer.js";
import { Prefix } from "./prefix.js";
import { threadCount } from "./threads.js";
import { Trainer } from "./trainer.js";

export { CheckError, GraphError, LoadError, OutOfMemoryError, RuntimeError, UnusableError } from "./errors.js";
export { Graph, named, Prefix, Trainer };

/**
 * @typedef {import("../arrays.js").NdArray} NdArray
 * @typedef {import("../manifest.js").Manifest} Manifest
 * @typedef {import("./builds.js").BuildName} BuildName
 * @typedef {import("./graph_file.js").GraphFile} GraphFile
 *
 * @typedef {object} Model What a trainer is made from.
 * @property {Manifest} manifest That of the whole model.
 * @property {import("../manifest.js").StepKind} kind
 * @property {Uint8Array} graph The training graph of that kind, or with `prefix` its suffix.
 * @property {readonly (NdArray | null)[]} frozen Null for a tensor that no graph reads.
 * @property {Prefix} [prefix] From `openPrefix`. A step then takes its features in place of the inputs.
 */

/** Return whether the build with WebGPU has all the types that a graph uses. @param {GraphFile} file */
function suitsWebGpuBuild({ types }) {
  return !types.has(ONNX_TYPES.float64) && !types.has(ONNX_TYPES.int16);
}

/** Return what identifies a training graph and its known-answer case. @param {Model} model */
function keyOf({ manifest, kind, prefix }) {
  const hashes = [graphFile(kind), FROZEN_FILE].map((name) => manifest.files[name].sha256);
  return JSON.stringify([hashes, Boolean(prefix), manifest.known_answers[kind]]);
}

/** Return what the trainer gets wrong in the known-answer case, or null. @param {Trainer} trainer @param {Model} model */
async function knownAnswerError(trainer, { manifest, kind, prefix }) {
  const known = manifest.known_answers[kind];
  if (!known) return null;
  /** @param {readonly NdArray[]} batch */
  const step = async (batch) => {
    if (!prefix) return trainer.step(batch);
    const count = manifest.inputs.length;
    const features = await prefix.run(named("d", batch.slice(0, count)));
    return trainer.step([...prefix.outputs.map((name) => features[name]), ...batch.slice(count)]);
  };
  const whole = { start: trainer.start.bind(trainer), weights: trainer.weights.bind(trainer), step };
  return findError(manifest, await solve(whole, manifest, known), known);
}

export class Runtime {
  #runtimeUrl;
  #hasGpu;
  /** @type {Partial<Record<BuildName, import("./builds.js").Build>>} */ #builds = {};
  /** @type {Partial<Record<BuildName, Backend>>} */ #cpus = {};
  /** @type {GpuBackend | null} */ #gpu = null;
  /** The latest training graph, which has passed its checks. @type {{key: string, graph: Graph} | null} */
  #loaded = null;
  /** The keys of the training graphs with which the GPU has failed. @type {Set<string>} */ #failedOnGpu = new Set();
  /** Why the GPU was last passed over, for a developer. @type {string | null} */ gpuFailure = null;

  /** @param {string} runtimeUrl @param {number} threads @param {boolean} hasGpu */
  constructor(runtimeUrl, threads, hasGpu) {
    this.#runtimeUrl = runtimeUrl;
    this.#hasGpu = hasGpu;
    this.threads = threads;
  }

  /**
   * Look at the hardware. Nothing is downloaded until a graph is opened.
   * @param {{runtimeUrl: string, threads?: number, gpu?: import("./gpu.js").GpuChoice}} options
   */
  static async load({ runtimeUrl, threads, gpu = "auto" }) {
    const folder = runtimeUrl.endsWith("/") ? runtimeUrl : `${runtimeUrl}/`;
    return new Runtime(folder, threadCount(threads, folder), await hasUsableGpu(gpu));
  }

  /** Load a graph on the CPU, from its file's bytes or from Base64. @param {Uint8Array | string} graph */
  async open(graph) {
    const file = readGraphFile(graph);
    return Graph.open(await this.#cpuFor(file), file);
  }

  /**
   * Load `prefix.onnx`, whose file holds only the names of its weights.
   * @param {Uint8Array} graph @param {Manifest} manifest @param {readonly (NdArray | null)[]} frozen
   */
  async openPrefix(graph, manifest, frozen) {
    const file = readGraphFile(graph);
    return Prefix.open(await this.#cpuFor(file), file, manifest, frozen);
  }

  /** Throw `UnusableError` if products with the bundle's int8 weights would be wrong here. @param {Manifest} manifest */
  async requireExactIntegers(manifest) {
    if (!manifest.integer_check) return;
    const graph = await this.open(manifest.integer_check);
    const fault = await findIntegerFault(graph).finally(() => graph.close());
    if (fault) throw new UnusableError(`ONNX Runtime ${fault} in this browser; export without --quantize`);
  }

  /**
   * Return what `use` returns when it is given a trainer of the model. If the GPU fails meanwhile, `use` is called again
   * with a trainer on the CPU. Throw `UnusableError` if no backend gets the known answer.
   * @template T @param {Model} model @param {(trainer: Trainer) => Promise<T>} use @returns {Promise<T>}
   */
  async withTrainer(model, use) {
    const key = keyOf(model);
    if (this.#loaded?.key !== key || this.#loaded.graph.backend.failure) await this.unload();
    const graph = this.#loaded?.graph ?? (await this.#openOnGpu(model, key)) ?? (await this.#openOnCpu(model));
    this.#loaded = { key, graph };
    model.prefix?.follow(graph.backend);
    const trainer = new Trainer(graph, model.manifest, model.frozen);
    const [outcome] = await Promise.allSettled([use(trainer)]);
    trainer.release();
    // The backend is asked, and not the outcome, as `use` may have caught the error or made another of it.
    if (graph.backend.failure) {
      this.#passOverGpu(key, graph.backend.failure);
      return this.withTrainer(model, use);
    }
    if (outcome.status === "rejected") throw outcome.reason;
    return outcome.value;
  }

  /** Free the training graph that `withTrainer` keeps for the next session, with its copy of the frozen tensors. */
  async unload() {
    await this.#loaded?.graph.close();
    this.#loaded = null;
  }

  /** @param {BuildName} name */
  async #build(name) {
    this.#builds[name] ??= await loadBuild(this.#runtimeUrl, name);
    return this.#builds[name];
  }

  /** Return the CPU's backend for a graph, of a build that is here already if one will do. @param {GraphFile} file */
  async #cpuFor(file) {
    const name = this.#hasGpu && suitsWebGpuBuild(file) && !this.#builds.plain ? "webgpu" : "plain";
    this.#cpus[name] ??= new Backend(await (await this.#build(name))(this.threads), this.threads);
    return this.#cpus[name];
  }

  /** Return the training graph on the GPU, or null if it cannot train there. @param {Model} model @param {string} key */
  async #openOnGpu(model, key) {
    // Only the known answer can show that a GPU computes correctly. The int8 operators have no kernels for it.
    const canBeChecked = model.kind in model.manifest.known_answers && !model.manifest.quantization;
    if (!this.#hasGpu || !canBeChecked || this.#failedOnGpu.has(key)) return null;
    const file = readGraphFile(model.graph);
    if (!suitsWebGpuBuild(file) || (model.prefix && !suitsWebGpuBuild(model.prefix.file))) return null;
    const build = await this.#build("webgpu");
    try {
      if (!this.#gpu || this.#gpu.failure) this.#gpu = new GpuBackend(await build(1));
      return await this.#openChecked(this.#gpu, file, model);
    } catch (error) {
      this.#passOverGpu(key, /** @type {Error} */ (error));
      return null;
    }
  }

  /** @param {Model} model */
  async #openOnCpu(model) {
    const file = readGraphFile(model.graph);
    const backend = await this.#cpuFor(file);
    try {
      return await this.#openChecked(backend, file, model);
    } catch (error) {
      if (!(error instanceof GraphError || error instanceof CheckError || error instanceof UnusableError)) throw error;
      // The data was made up, so the whole message may go to the coordinator.
      throw new UnusableError(`${backend.label} cannot train this model: ${error.message}`);
    }
  }

  /** @param {Backend} backend @param {GraphFile} file @param {Model} model */
  async #openChecked(backend, file, model) {
    const graph = await Graph.open(backend, file);
    const trainer = new Trainer(graph, model.manifest, model.frozen);
    model.prefix?.follow(backend);
    try {
      const wrong = await knownAnswerError(trainer, model).finally(() => trainer.release());
      if (wrong) throw new UnusableError(`it gets ${wrong} wrong in the bundle's known-answer case`);
      return graph;
    } catch (error) {
      await graph.close();
      throw error;
    }
  }

  /** @param {string} key @param {Error} cause */
  #passOverGpu(key, cause) {
    this.#gpu?.abandon(cause);
    this.#gpu = null;
    this.#failedOnGpu.add(key);
    this.gpuFailure = cause.message;
  }
}
