/**
 * One session in the worker: its tensors, and the scoring and training that `update.js` and `personalising.js` put
 * together. It mirrors the Python agent's `ClientSession`, and gives the same results.
 */

import { CountedRows, rowLengths } from "../data/index.js";
import { maxLength } from "../manifest.js";
import { planned } from "./batches.js";
import { decode } from "./compression.js";
import { Feed } from "./feed.js";
import { afterPrefix, needsGradients, stepKind } from "./files.js";
import { NO_WORK, train } from "./loop.js";
import { StepMemory, scoringBudgetBytes } from "./memory.js";
import { microBatchStepper } from "./micro_batches.js";
import { score } from "./scoring.js";
import { Split } from "./split.js";
import { graphStepper, optimizerStepper } from "./steppers.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Checkpoint, Rows} from "../data/types.js"
 * @import {Assign, Recipe} from "../protocol/types.js"
 * @import {Trainer} from "../runtime/index.js"
 * @import {Bundle} from "./bundle.js"
 * @import {Work} from "./loop.js"
 * @import {Plan} from "./memory.js"
 * @import {ComputedUsage, Progress} from "./types.js"
 */

/**
 * @typedef {{weights: Uint8Array, local: Uint8Array | null, residual: Uint8Array | null}} Stored
 * @typedef {{minRows: number, memoryBytes: number, checkpoint: Checkpoint}} Limits
 * @typedef {object} Trained
 * @property {NdArray[]} weights
 * @property {Work} work
 * @property {number | null} firstLoss
 * @property {boolean} meetsFloor Whether the batches held `minRows` distinct rows with a label.
 */

export class Session {
  /** Sentences for the device's owner alone. @type {string[]} */
  notes = [];
  /** Whether a trainer has been loaded and has begun. From then on, a failure may come from the data. */
  hasBegun = false;
  #bundle;
  #limits;
  #feed;
  #work = NO_WORK;
  #fraction = 0;
  #runtime = "";
  #steppingS = 0;
  /** @type {number | null} */ #prefixRows = null;

  /** @param {Assign} assign @param {Bundle} bundle @param {Stored} stored @param {Limits} limits */
  constructor(assign, bundle, stored, limits) {
    this.assign = assign;
    this.stored = stored;
    this.minRows = limits.minRows;
    this.split = new Split(bundle.manifest, assign.personal?.local ?? []);
    /** Whether the session is under differential privacy, and so must not show by its time how much data it has. */
    this.hidesData = Boolean(assign.privacy?.mechanism);
    this.#bundle = bundle;
    this.#limits = limits;
    this.#feed = new Feed(bundle, limits.checkpoint);
  }

  /** Yield new copies of the weights that the device received. */
  received() {
    return decode(this.#bundle.manifest, this.assign.compression.download, this.stored.weights);
  }

  /** Return new copies of the received weights, with the device's own local tensors if it has any. */
  personalWeights() {
    return this.split.withLocal([...this.received()], this.stored.local);
  }

  /** The usage so far. Under privacy terms it has no figure that comes from the data. @returns {ComputedUsage} */
  get usage() {
    const usage = { stepping_s: this.#steppingS, runtime: this.#runtime };
    if (this.assign.privacy) return usage;
    return { ...usage, ...this.#work, ...(this.#prefixRows === null ? {} : { prefix_rows: this.#prefixRows }) };
  }

  /** @returns {Progress} */
  get progress() {
    return { usage: this.usage, fraction: this.#fraction, steps: this.#work.steps };
  }

  /** @param {Rows} heldOut @param {readonly NdArray[]} weights */
  score(heldOut, weights) {
    const { minRows, memoryBytes, checkpoint } = this.#limits;
    const budgetBytes = scoringBudgetBytes(this.#bundle.manifest, memoryBytes, () => this.#longest(heldOut));
    const take = this.#feed.forScoring(heldOut);
    const { statistics } = this.assign;
    return score(this.#bundle, heldOut, weights, { take, statistics, minRows, budgetBytes, checkpoint });
  }

  /** Train from the `personalWeights`. @param {Rows} data @param {Recipe} recipe @returns {Promise<Trained>} */
  train(data, recipe) {
    const memory = new StepMemory(this.#bundle.manifest, recipe, this.#limits.memoryBytes);
    const plan = this.hidesData ? memory.planWithoutData() : memory.plan(data.size, () => this.#longest(data));
    return this.#bundle.withTrainer(stepKind(recipe), async (trainer) => {
      this.hasBegun = true;
      this.#runtime = trainer.label;
      return this.#runSteps(await this.#stepper(trainer, recipe, plan), data, recipe);
    });
  }

  /** @param {Trainer} trainer @param {Recipe} recipe @param {Plan} mostRows */
  async #stepper(trainer, recipe, mostRows) {
    const manifest = afterPrefix(this.#bundle.manifest);
    const weights = this.personalWeights();
    if (mostRows && manifest.accumulation) {
      const divisors = await this.#bundle.inlineGraph(manifest.accumulation.divisors);
      const noiseGroups = manifest.accumulation.noise_groups;
      const { checkpoint } = this.#limits;
      return microBatchStepper(trainer, manifest, weights, recipe, { divisors, noiseGroups, mostRows, checkpoint });
    }
    if (needsGradients(recipe)) return optimizerStepper(trainer, manifest, weights, recipe);
    return graphStepper(trainer, weights, recipe);
  }

  /** @param {import("./steppers.js").Stepper} stepper @param {Rows} data @param {Recipe} recipe @returns {Promise<Trained>} */
  async #runSteps(stepper, data, recipe) {
    const whole = this.#bundle.manifest;
    const manifest = afterPrefix(whole);
    const { seed } = this.assign;
    const counted = new CountedRows(whole, this.minRows);
    const fed = this.#feed.forTraining(data, recipe, seed);
    const take = async (/** @type {Int32Array | number[]} */ rows) => {
      const batch = await fed(rows);
      counted.count(rows, batch[manifest.inputs.length]);
      return batch;
    };
    const plannedSteps = planned(data.size, recipe, manifest.min_batch).steps;
    const [startMs, scoredRows] = [performance.now(), this.#feed.computedRows];
    /** @type {number | null} */
    let firstLoss = null;
    let work = NO_WORK;
    for await (work of train(
      stepper,
      manifest,
      { size: data.size, take },
      { recipe, seed, hidesData: this.hidesData },
    )) {
      firstLoss ??= work.loss;
      // The loss goes into the session's log however the session ends. A loss over very few rows could reveal them.
      this.#work = counted.meetsFloor ? work : { ...work, loss: null };
      this.#fraction = work.steps / plannedSteps;
      this.#steppingS = (performance.now() - startMs) / 1000;
      if (whole.prefix) this.#prefixRows = this.#feed.computedRows - scoredRows;
      await this.#limits.checkpoint();
    }
    return { weights: await stepper.weights(), work, firstLoss, meetsFloor: counted.meetsFloor };
  }

  /** Return the length of the longest row, if the graphs that run leave that free. @param {Rows} data */
  #longest(data) {
    const { manifest } = this.#bundle;
    if (maxLength(afterPrefix(manifest)) === null) return null;
    return Array.from(rowLengths(manifest, data)).reduce((longest, length) => Math.max(longest, length), 1);
  }
}
