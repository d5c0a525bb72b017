/**
 * The models that the device can predict with: the last final model, and any weights that it has received since.
 *
 * @import { Examples } from "../data/types.js"
 * @import { Manifest } from "../manifest.js"
 * @import { BlobRef, Encoding } from "../protocol/types.js"
 * @import { PredictionRequest } from "../training/types.js"
 * @import { FileCache } from "./files.js"
 * @import { Store } from "./store.js"
 * @import { Tensors } from "./tensors.js"
 *
 * @typedef {"final" | "latest"} ModelKind
 *
 * @typedef {object} Model Its files are in the cache.
 * @property {string} run
 * @property {string | null} tag The name of a final model.
 * @property {BlobRef} manifest
 * @property {BlobRef} weights
 * @property {Encoding} encoding
 * @property {number[]} local The positions of the weights that the run's local tensors replace.
 * @property {string[]} hashes The files to keep for it.
 */

import { predictionFiles } from "../engine.js";
import { parseManifest } from "../manifest.js";

export class Models {
  /** @type {Model | null} */
  final = null;
  /** @type {Model | null} */
  latest = null;
  /** Called when either has changed. */
  onChange = () => {};

  #store;
  #files;
  #tensors;

  /** @param {Store} store @param {FileCache} files @param {Tensors} tensors */
  constructor(store, files, tensors) {
    this.#store = store;
    this.#files = files;
    this.#tensors = tensors;
  }

  async load() {
    this.final = /** @type {Model | undefined} */ (await this.#store.get("model/final")) ?? null;
    this.latest = /** @type {Model | undefined} */ (await this.#store.get("model/latest")) ?? null;
  }

  /** The model that predicts, unless another is asked for. @returns {ModelKind | null} */
  get preferred() {
    if (this.final) return "final";
    return this.latest ? "latest" : null;
  }

  /** The files that must stay in the cache. */
  get hashes() {
    return [...(this.final?.hashes ?? []), ...(this.latest?.hashes ?? [])];
  }

  /** Keep a model whose files are stored. A final one replaces both. @param {Model} model */
  async keep(model) {
    const kind = model.tag ? "final" : "latest";
    this[kind] = model;
    const isSaved = await this.#store.put(`model/${kind}`, model);
    if (isSaved && kind === "final") await this.#forget("latest");
    this.onChange();
  }

  /**
   * Return what the engine needs to predict with a model. One whose files have gone is forgotten, and so sent again.
   *
   * @param {Examples} examples @param {ModelKind | null} kind
   * @returns {Promise<PredictionRequest>}
   */
  async request(examples, kind = this.preferred) {
    const model = kind && this[kind];
    if (!kind || !model) throw new Error("This device has no model yet. It gets one when it first trains.");
    const request = await this.#read(model);
    if (request) return { ...request, examples };
    if (model !== this[kind]) return this.request(examples); // newer weights replaced it meanwhile
    await this.#forget(kind);
    this.onChange();
    throw new Error("The browser has lost some of the model. It will be fetched again when the server offers it.");
  }

  /** @param {Model} model */
  async #read(model) {
    const manifestFile = await this.#files.read(model.manifest);
    const weights = await this.#files.read(model.weights);
    if (!manifestFile || !weights) return null;
    const manifest = parseManifest(await manifestFile.text());
    /** @type {Record<string, Blob>} */
    const files = {};
    for (const ref of predictionFiles(manifest)) {
      const file = await this.#files.read(ref);
      if (!file) return null;
      files[ref.sha256] = file;
    }
    const bytes = await this.#tensors.readLocal(model.run, manifest, model.local);
    return { manifest, files, weights, encoding: model.encoding, local: bytes && { positions: model.local, bytes } };
  }

  /** @param {ModelKind} kind */
  async #forget(kind) {
    this[kind] = null;
    await this.#store.delete(`model/${kind}`);
  }
}

/** Return the hashes of all of a bundle's files and frozen tensors. @param {Manifest} manifest */
export function hashesOf(manifest) {
  const frozen = manifest.frozen_hashes.filter((sha256) => sha256 !== null);
  return [...Object.values(manifest.files).map((file) => file.sha256), ...frozen];
}
