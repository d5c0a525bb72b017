/** Runs the worker's jobs, and keeps the runtime, the bundle and the data between them while they stay the same. */

import { checkData, DataLoader, DeclinedError, describeSkipped, hasRows, holdOut } from "../data/index.js";
import { usesData } from "../protocol/messages.js";
import { Runtime } from "../runtime/index.js";
import { planned } from "./batches.js";
import { Bundle } from "./bundle.js";
import { featureCacheBytes } from "./memory.js";
import { personalise } from "./personalising.js";
import { runPrediction } from "./predicting.js";
import { screen } from "./screening.js";
import { Session } from "./session.js";
import { readContent } from "./tensors.js";
import { makeUpdate } from "./update.js";

/**
 * @import {Checkpoint, Rows} from "../data/types.js"
 * @import {Manifest} from "../manifest.js"
 * @import {Content, Files, PredictionRequest, Progress, SessionRequest, SessionResult, Settings} from "./types.js"
 */

export class Workspace {
  /** @type {Runtime | null} */ #runtime = null;
  /** @type {Bundle | null} */ #bundle = null;
  /** @type {Session | null} */ #session = null;
  #loader = new DataLoader();

  /** That of the session under way, if there is one. @returns {Progress | undefined} */
  get progress() {
    return this.#session?.progress;
  }

  /** @param {SessionRequest} request @param {Settings} settings @param {Checkpoint} checkpoint @returns {Promise<SessionResult>} */
  async runSession(request, settings, checkpoint) {
    const { assign, manifest, minRows } = request;
    const { memoryBytes } = settings;
    screen(assign, manifest, minRows, memoryBytes);
    const bundle = await this.#open(manifest, request.files, settings);
    const read = async (/** @type {Content | null | undefined} */ content) => (content ? readContent(content) : null);
    const weights = await readContent(request.weights);
    const stored = { weights, local: await read(request.local), residual: await read(request.residual) };
    const session = new Session(assign, bundle, stored, { minRows, memoryBytes, checkpoint });
    this.#session = session;

    const [data, heldOut] = usesData(assign)
      ? await this.#rows(request, bundle, memoryBytes, checkpoint, session.notes)
      : [null, null];
    const scored = heldOut && hasRows(heldOut, manifest, minRows) ? heldOut : null;
    if (heldOut && !scored) session.notes.push(`No score is sent, as fewer than ${minRows} rows are held out.`);
    /** @type {Partial<SessionResult>} */
    let made = {};
    if (!assign.final && data) made = await makeUpdate(session, data, scored);
    else if (assign.personal) made = await personalise(session, assign.personal, data, scored);

    const [usage, notes] = [session.usage, [...new Set(session.notes)]];
    const { examples, steps, loss, stepping_s } = usage;
    const offer = assign.privacy ? {} : { examples, steps, loss, stepping_s, ...made.offer };
    return { delta: new Uint8Array(), residual: null, local: null, model: null, ...made, offer, usage, notes };
  }

  /** @param {PredictionRequest} request @param {Settings} settings @param {Checkpoint} checkpoint */
  async predict(request, settings, checkpoint) {
    const bundle = await this.#open(request.manifest, request.files, settings);
    return runPrediction(bundle, request, settings.memoryBytes, checkpoint);
  }

  /** Let go of what belongs to the last job alone. */
  endJob() {
    this.#session = null;
    if (this.#bundle) this.#bundle.files = {};
  }

  /** @param {Manifest} manifest @param {Files} files @param {Settings} settings */
  async #open(manifest, files, settings) {
    this.#runtime ??= await Runtime.load(settings);
    if (!this.#bundle || JSON.stringify(this.#bundle.manifest) !== JSON.stringify(manifest)) {
      await this.#runtime.requireExactIntegers(manifest);
      await this.#runtime.unload();
      await this.#bundle?.close();
      this.#bundle = new Bundle(this.#runtime, manifest);
    }
    this.#bundle.files = files;
    return this.#bundle;
  }

  /**
   * Return the rows to train on and the rows to score. Throw if no order of the rows could meet the row floor.
   *
   * @param {SessionRequest} request @param {Bundle} bundle @param {number} memoryBytes @param {Checkpoint} checkpoint
   * @param {string[]} notes Gets a sentence if photos are left out.
   * @returns {Promise<[Rows, Rows | null]>}
   */
  async #rows({ assign, examples, minRows }, { manifest, features }, memoryBytes, checkpoint, notes) {
    if (!examples) throw new Error("this session needs examples");
    const { recipe } = assign;
    const whole = await this.#loader.load(examples, manifest, checkpoint);
    if (whole.skipped.length) notes.push(describeSkipped(whole.skipped));
    await features.prepare(whole, featureCacheBytes(memoryBytes));
    const [training, heldOut] = holdOut(whole, recipe.holdout, manifest.min_batch);
    if (assign.only_scores || assign.final) return [training, heldOut];
    try {
      checkData(whole, training, manifest, recipe, minRows, planned(training.size, recipe, manifest.min_batch).batched);
    } catch (error) {
      // Whoever has given enough photos must learn why they are too few.
      if (error instanceof DeclinedError) error.message = [error.message, ...notes].join(" ");
      throw error;
    }
    return [training, heldOut];
  }
}
