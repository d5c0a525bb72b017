/** Adds up counts by class and sums of errors while rows are scored, in the same runs of the graph as the loss. */

import { sizeOf } from "../arrays.js";
import { isIgnored } from "../data/index.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Labels, Manifest} from "../manifest.js"
 * @import {Assign, Score} from "../protocol/types.js"
 */

/**
 * @typedef {object} Tally
 * @property {string[]} outputs Those of the evaluation graph that it reads.
 * @property {number} rows How many rows with a label it has seen.
 * @property {(values: Record<string, NdArray>, target: NdArray) => void} observe
 * @property {() => Partial<Score>} result
 */

/** Return `value`, or null if it is NaN or infinite, which JSON cannot hold. @param {number} value */
export function finite(value) {
  return Number.isFinite(value) ? value : null;
}

/** Return a tally for each of the `statistics` that the model can give. @param {Manifest} manifest @param {Assign["statistics"]} statistics */
export function talliesFor({ scoring, labels, target }, statistics) {
  /** @type {Tally[]} */
  const tallies = [];
  if (statistics.includes("class_counts")) {
    if (scoring?.classes) {
      tallies.push(new ClassTally(scoring.classes.count, scoring.classes.is_multi_label, null));
    } else if (labels) {
      // Yes-or-no labels with one long axis are one for each class, and not a map of pixels.
      const isMultiLabel = labels.threshold !== null && target.shape.filter((size) => size > 1).length === 1;
      tallies.push(new ClassTally(isMultiLabel ? sizeOf(target.shape) : labels.classes, isMultiLabel, labels));
    }
  }
  // In a padded target, nothing tells the padding from real numbers.
  if (statistics.includes("errors") && scoring?.estimate && target.padding === null) {
    tallies.push(new ErrorTally(scoring.estimate, scoring.masked_targets));
  }
  return tallies;
}

/** Call `count` with the place of each label, and return for how many rows it counted any. @param {number} rows @param {number} size @param {(at: number) => boolean} count */
function countedRows(rows, size, count) {
  const width = size / rows;
  let counted = 0;
  for (let row = 0; row < rows; row++) {
    let isCounted = false;
    for (let at = row * width; at < (row + 1) * width; at++) isCounted = count(at) || isCounted;
    if (isCounted) counted += 1;
  }
  return counted;
}

/** Counts the labels, predictions and correct predictions of each class. */
class ClassTally {
  rows = 0;
  #isMultiLabel;
  #oldLabels;
  #counts;

  /** @param {number} classes @param {boolean} isMultiLabel @param {Labels | null} oldLabels Set for a bundle whose graph gives only `predicted`. */
  constructor(classes, isMultiLabel, oldLabels) {
    const none = () => Array.from({ length: classes }, () => 0);
    this.#counts = { labels: none(), predicted: none(), correct: none() };
    this.#isMultiLabel = isMultiLabel;
    this.#oldLabels = oldLabels;
    this.outputs = oldLabels ? ["predicted"] : ["true_class", "chosen_class"];
  }

  /** @param {Record<string, NdArray>} values @param {NdArray} target */
  observe(values, target) {
    const [truths, choices] = this.#oldLabels ? [target, values.predicted] : [values.true_class, values.chosen_class];
    const { labels, predicted, correct } = this.#counts;
    this.rows += countedRows(target.shape[0], truths.data.length, (at) => {
      const [truth, choice] = [this.#classOf(Number(truths.data[at])), Number(choices.data[at])];
      if (truth < 0) return false;
      if (this.#isMultiLabel) {
        const column = at % labels.length;
        if (truth === 1) labels[column] += 1;
        if (choice === 1) predicted[column] += 1;
        if (truth === 1 && choice === 1) correct[column] += 1;
      } else {
        labels[truth] += 1;
        predicted[choice] += 1;
        if (truth === choice) correct[truth] += 1;
      }
      return true;
    });
  }

  result() {
    return { class_counts: this.#counts };
  }

  /** Return a label's class, or -1 if it does not count. @param {number} label */
  #classOf(label) {
    if (!this.#oldLabels) return label;
    if (isIgnored(this.#oldLabels, label)) return -1;
    return this.#oldLabels.threshold === null ? label : Number(label > 0.5);
  }
}

/** Sums the errors of the output `estimate`, without targets that are NaN or in a `masked` range. */
class ErrorTally {
  rows = 0;
  #masked;
  #count = 0;
  #absolute = 0;
  #squared = 0;

  /** @param {string} estimate @param {[number, number][]} masked */
  constructor(estimate, masked) {
    this.outputs = [estimate];
    this.#masked = masked;
  }

  /** @param {Record<string, NdArray>} values @param {NdArray} target */
  observe(values, target) {
    const estimates = values[this.outputs[0]].data;
    this.rows += countedRows(target.shape[0], target.data.length, (at) => {
      const wanted = Number(target.data[at]);
      if (Number.isNaN(wanted) || this.#masked.some(([low, high]) => low <= wanted && wanted <= high)) return false;
      const error = Number(estimates[at]) - wanted;
      this.#count += 1;
      this.#absolute += Math.abs(error);
      this.#squared += error * error;
      return true;
    });
  }

  result() {
    return { errors: { count: this.#count, absolute: finite(this.#absolute), squared: finite(this.#squared) } };
  }
}
