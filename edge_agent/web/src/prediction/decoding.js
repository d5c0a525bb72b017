/** Turns a batch of the model's output into each row's `predicted` and `probability`, as the Python agent does. */

import { sizeOf } from "../arrays.js";
import { DataError } from "../data/errors.js";
import { copyInto, range, transposed } from "../data/numbers.js";
import { PREDICTION_DEFAULTS } from "../manifest.js";

/** @import { NdArray } from "../arrays.js" */
/** @import { Manifest, Prediction } from "../manifest.js" */

/**
 * One value, or nested lists of them where the model predicts for each token, pixel or label.
 * @typedef {string | number | Nested[]} Nested
 * @typedef {{predicted: Nested, probability: Nested | null}} Answer
 * @typedef {{shape: number[], values: Float64Array}} Scores
 */

const DIGITS = 6; // of a probability; float32 has no more

/** Return whether the model is a language model: by its loss, or by its text's target. @param {Manifest} manifest */
export function predictsNextToken({ prediction, text }) {
  return prediction?.kind === "next_token" || Boolean(text && text.target !== "label");
}

/** Return an output as doubles, with its axis of rows first, and that of classes, if it has one, last.
 * @param {NdArray} output @param {number} batchAxis @param {number | null} classAxis @returns {Scores} */
function arranged({ shape, data }, batchAxis, classAxis) {
  const values = new Float64Array(data.length);
  copyInto(values, data);
  const others = range(0, shape.length).filter((axis) => axis !== batchAxis && axis !== classAxis);
  const order = [batchAxis, ...others, ...(classAxis === null ? [] : [classAxis])];
  return { shape: order.map((axis) => shape[axis]), values: transposed(values, shape, order) };
}

/** Split values into runs of equal length. @param {Float64Array} values @param {number} length */
function runsOf(values, length) {
  return range(0, values.length / length).map((at) => values.subarray(at * length, (at + 1) * length));
}

/** Say how to read the first output of a bundle that was exported before manifests stated that.
 * @param {Manifest} manifest @param {NdArray} output @returns {Prediction} */
function guessPrediction({ labels }, output) {
  if (!labels) return { ...PREDICTION_DEFAULTS, kind: "values" };
  // The threshold is 0.5 for a probability, and 0 for a logit.
  if (labels.threshold !== null)
    return { ...PREDICTION_DEFAULTS, kind: "yes_no", probabilities: labels.threshold !== 0 };
  const axis = labels.axis ?? output.shape.length - 1;
  const probabilities = runsOf(arranged(output, 0, axis).values, output.shape[axis]).every(
    (scores) => scores.every((score) => score >= 0) && Math.abs(scores.reduce((sum, each) => sum + each) - 1) <= 2e-5,
  );
  return { ...PREDICTION_DEFAULTS, kind: "classes", class_axis: axis, probabilities };
}

/** Return flat values as nested lists of this shape. @param {(string | number)[]} values @param {number[]} shape
 * @returns {Nested} */
function nested(values, shape) {
  if (shape.length < 2) return shape.length ? values : values[0];
  const size = sizeOf(shape.slice(1));
  return range(0, shape[0]).map((at) => nested(values.slice(at * size, (at + 1) * size), shape.slice(1)));
}

/** @param {number[]} shape */
function squeezed(shape) {
  return shape.filter((length) => length !== 1);
}

/** @param {number} value */
function finite(value) {
  if (Number.isFinite(value)) return value;
  throw new DataError("The model gives no finite answer for some examples. Look for values far out of range.");
}

/** @param {number} probability */
function rounded(probability) {
  return Number(finite(probability).toFixed(DIGITS));
}

/** Return the best class and its probability. Logits and log-probabilities get a softmax.
 * @param {Float64Array} scores @param {Prediction} how */
function likeliest(scores, how) {
  const best = scores.reduce((highest, score) => Math.max(highest, score));
  const probability = how.probabilities ? best : 1 / scores.reduce((sum, score) => sum + Math.exp(score - best), 0);
  return { index: scores.indexOf(best), probability: rounded(probability) };
}

/** @param {Manifest} manifest @param {number} index */
function nameOf(manifest, index, lowest = 0) {
  return manifest.class_names[index] ?? index + lowest;
}

/** Read scores that each stand for yes or no: one label, several labels, or one at each token or pixel.
 * @param {Manifest} manifest @param {Prediction} how @param {Scores} scores @returns {Answer} */
function yesOrNo(manifest, how, { shape, values }) {
  const yes = Array.from(values, (score) => finite(how.probabilities ? score : 1 / (1 + Math.exp(-score))));
  if (shape.length === 1 && !how.per_token) {
    const present = range(0, yes.length).filter((index) => yes[index] > 0.5); // multi-label: list those that apply
    return {
      predicted: present.map((index) => nameOf(manifest, index)),
      probability: present.map((index) => rounded(yes[index])),
    };
  }
  const answers = manifest.class_names.length === 2 ? manifest.class_names : [how.lowest, 1];
  const predicted = yes.map((chance) => answers[chance > 0.5 ? 1 : 0]);
  const probabilities = yes.map((chance) => rounded(Math.max(chance, 1 - chance)));
  return { predicted: nested(predicted, shape), probability: nested(probabilities, shape) };
}

/** Read one row's output. @param {Manifest} manifest @param {Prediction} how @param {Scores} row @returns {Answer} */
function answerOf(manifest, how, { shape, values }) {
  const shown = (/** @type {number[]} */ lengths) => (how.per_token ? lengths : squeezed(lengths));
  if (how.kind === "values") return { predicted: nested(Array.from(values, finite), shown(shape)), probability: null };
  if (how.kind === "yes_no") return yesOrNo(manifest, how, { shape: shown(shape), values });
  const classes = shape[shape.length - 1];
  if (predictsNextToken(manifest)) {
    const { index, probability } = likeliest(values.subarray(-classes), how);
    return { predicted: index, probability }; // the token's number, as a browser has no tokenizer
  }
  const best = runsOf(values, classes).map((scores) => likeliest(scores, how));
  const places = shown(shape.slice(0, -1));
  const predicted = best.map(({ index }) => nameOf(manifest, index, how.lowest));
  const probabilities = best.map(({ probability }) => probability);
  return { predicted: nested(predicted, places), probability: nested(probabilities, places) };
}

/**
 * Return the prediction for each of a batch's `count` rows.
 * @param {Manifest} manifest @param {NdArray[]} outputs Those of the graph that predicts. @param {number} count
 * @param {number[] | null} lengths Where each row's padding starts, if the rows are padded sequences.
 * @returns {Answer[]}
 */
export function decodeOutputs(manifest, outputs, count, lengths) {
  const how = manifest.prediction ?? guessPrediction(manifest, outputs[0]);
  const { shape, values } = arranged(outputs[how.output], how.batch_axis, how.class_axis);
  // The model may have flattened rows and tokens into one axis.
  const rowShape = shape[0] === count ? shape.slice(1) : [shape[0] / count, ...shape.slice(1)];
  return runsOf(values, sizeOf(rowShape)).map((row, at) => {
    if (!lengths || !how.per_token) return answerOf(manifest, how, { shape: rowShape, values: row });
    const kept = [Math.min(Math.max(lengths[at], 1), rowShape[0]), ...rowShape.slice(1)];
    return answerOf(manifest, how, { shape: kept, values: row.subarray(0, sizeOf(kept)) });
  });
}

/** Return the predictions of a bundle whose graph gives labels, and no scores.
 * @param {Manifest} manifest @param {NdArray} labels @returns {Answer[]} */
export function decodeLabels(manifest, labels) {
  const shape = labels.shape.slice(1);
  return runsOf(arranged(labels, 0, null).values, sizeOf(shape)).map((row) => {
    const names = Array.from(row, (index) => nameOf(manifest, index));
    return { predicted: nested(names, squeezed(shape)), probability: null };
  });
}
