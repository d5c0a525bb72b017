/**
 * The work of one session: its download, its computation in the worker, and its upload.
 *
 * Each step reports to the session logic by an event. After `halt`, nothing more is reported or stored.
 *
 * @import { Engine } from "../engine.js"
 * @import { Examples } from "../data/types.js"
 * @import { Manifest } from "../manifest.js"
 * @import { Event } from "../protocol/events.js"
 * @import { Assign, BlobRef, Bytes, UpMessage } from "../protocol/types.js"
 * @import { SessionResult } from "../training/types.js"
 * @import { State } from "./state.js"
 * @import { Send } from "./transfers.js"
 *
 * @typedef {object} Context
 * @property {State} state
 * @property {Engine} engine
 * @property {(manifest: Manifest) => Examples | Promise<Examples>} examples
 * @property {number} minRows
 * @property {Send} send
 * @property {(event: Event) => void} report
 * @property {(error: unknown) => void} fail
 */

import { filesNeeded } from "../engine.js";
import { parseManifest } from "../manifest.js";
import { refOf } from "../protocol/blobs.js";
import { usesData } from "../protocol/messages.js";
import { messageOf, WorkError } from "./errors.js";
import { hashesOf } from "./models.js";
import { Download, Upload } from "./transfers.js";

const MAX_MANIFEST_BYTES = 16 * 2 ** 20;

export class Work {
  /** @type {Upload | null} */
  upload = null;
  /** The share of the steps that is done, or null before the first. @type {number | null} */
  trained = null;
  /** What the engine has to tell the person. @type {string[]} */
  notes = [];

  #context;
  #stopper = new AbortController();
  #signal = this.#stopper.signal;
  /** @type {{manifest: Manifest, files: Record<string, Blob>} | null} */
  #fetched = null;

  /** @param {Assign} assign @param {Context} context */
  constructor(assign, context) {
    this.assign = assign;
    this.#context = context;
    this.download = new Download(context.state.files, context.send, this.#signal);
  }

  /** Fetch the files that the cache lacks, and delete those that neither this session nor a stored model needs. */
  fetch() {
    return this.#attempt(async () => {
      const { assign } = this;
      const { state, engine, minRows } = this.#context;
      const manifest = await this.#fetchManifest();
      engine.screen(assign, manifest, minRows); // spares the download to a session that is sure to fail
      const hashes = [assign.manifest.sha256, assign.weights.sha256, ...hashesOf(manifest)];
      await state.files.keepOnly([...hashes, ...state.models.hashes]);
      // The largest come first: after small files the link would seem fast, and be asked for too much at once. The
      // weights come last, as the coordinator takes their end for the end of the download.
      const needed = filesNeeded(assign, manifest).toSorted((one, other) => other.size_bytes - one.size_bytes);
      this.#fetched = { manifest, files: await this.download.fetch([...needed, assign.weights]) };
      if (!assign.final) await this.#keepModel(manifest, assign.weights);
      this.#report({ kind: "downloaded" });
    });
  }

  /** Run the session in the worker, store what it leaves, and get ready to upload its delta. */
  compute() {
    return this.#attempt(async () => {
      if (!this.#fetched) throw new Error("a session's files must be fetched before it computes");
      const { assign } = this;
      const { manifest, files } = this.#fetched;
      const { state, engine, minRows } = this.#context;
      const residual = await state.tensors.readResidual(assign);
      const local = await state.tensors.readLocal(assign.run, manifest, assign.personal?.local ?? []);
      this.#signal.throwIfAborted();
      const examples = usesData(assign) ? await this.#context.examples(manifest) : null;
      const result = await engine.run(
        { assign, manifest, files, minRows, weights: files[assign.weights.sha256], residual, local, examples },
        ({ usage, fraction }) => {
          this.trained = fraction;
          this.#report({ kind: "counted", counters: usage });
        },
        this.#signal,
      );
      this.notes = result.notes;
      this.#report({ kind: "counted", counters: result.usage });
      const delta = await refOf(result.delta);
      if (assign.final) await this.#keepFinalModel(manifest, result.model);
      this.#signal.throwIfAborted();
      // The offer does not wait for these writes, so that a finished delta is sent even if the storage is full.
      this.#keepTensors(manifest, result).catch(() => {});
      state.tensors.keepDelta(result.delta);
      this.offer(delta, result.delta);
      this.#report({ kind: "trained", offer: { ...result.offer, delta } });
    });
  }

  /** Answer the coordinator's requests for a delta from now on. @param {BlobRef} delta @param {Bytes} bytes */
  offer(delta, bytes) {
    const send = (/** @type {UpMessage} */ message) => {
      if (message.kind === "chunk") this.#report({ kind: "moved", size_bytes: message.body.data.length });
      return this.#context.send(message);
    };
    this.upload = new Upload(delta, bytes, send, this.#signal);
  }

  halt() {
    this.#stopper.abort();
  }

  async #fetchManifest() {
    const ref = this.assign.manifest;
    if (ref.size_bytes > MAX_MANIFEST_BYTES) {
      throw new WorkError("the model's manifest is too large", "the manifest is too large");
    }
    const text = await (await this.download.fetch([ref]))[ref.sha256].text();
    this.#signal.throwIfAborted();
    try {
      return parseManifest(text);
    } catch (error) {
      throw new WorkError(messageOf(error), messageOf(error));
    }
  }

  /** @param {Manifest} manifest @param {SessionResult} result */
  async #keepTensors(manifest, { residual, local }) {
    const { assign } = this;
    const { tensors } = this.#context.state;
    const isTraining = !assign.final && !assign.only_scores;
    await Promise.all([
      isTraining && tensors.keepResidual(assign, residual),
      local && tensors.keepLocal(assign.run, manifest, assign.personal?.local ?? [], local),
    ]);
  }

  /** @param {Manifest} manifest @param {Bytes | null} personal The personal model's weights, if there is one. */
  async #keepFinalModel(manifest, personal) {
    const weights = personal ? await refOf(personal) : this.assign.weights;
    if (personal) await this.#context.state.files.add(weights, personal);
    await this.#keepModel(manifest, weights);
  }

  /** @param {Manifest} manifest @param {BlobRef} weights */
  #keepModel(manifest, weights) {
    this.#signal.throwIfAborted();
    const { run, final, compression, personal, manifest: manifestRef } = this.assign;
    return this.#context.state.models.keep({
      run,
      tag: final,
      manifest: manifestRef,
      weights,
      encoding: final ? "none" : compression.download,
      local: final ? [] : (personal?.local ?? []), // a final model has its local tensors in place
      hashes: [manifestRef.sha256, weights.sha256, ...hashesOf(manifest)],
    });
  }

  /** @param {Event} event */
  #report(event) {
    if (!this.#signal.aborted) this.#context.report(event);
  }

  /** Run a step, and fail the session if it throws. @param {() => Promise<void>} step */
  async #attempt(step) {
    try {
      await step();
    } catch (error) {
      if (!this.#signal.aborted) this.#context.fail(error);
    }
  }
}
