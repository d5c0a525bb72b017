/**
 * The known-answer test: a made-up training case that a device runs before it trusts a backend.
 *
 * Some backends compute wrong gradients without any error. The manifest has PyTorch's result for this case: each step's
 * loss, and a *sketch* of each tensor's update. That is five numbers: the L2 norm of the tensor, that of its change, and
 * three random projections of the change, which show whether its direction is right.
 */

import { weightsOf } from "../manifest.js";
import { madeUpBatch, madeUpWeights, PERIOD, pattern } from "./made_up.js";

/**
 * @typedef {import("../arrays.js").NdArray} NdArray
 * @typedef {import("../manifest.js").Manifest} Manifest
 * @typedef {import("../manifest.js").KnownAnswer} KnownAnswer
 * @typedef {Pick<KnownAnswer, "losses" | "sketches">} Answer
 */

const [ROWS, STEPS] = [4, 2];
const EPSILON = 2 ** -23; // of float32
// Updates may differ by this share, because rounding can move a ReLU's input across zero and so change a gradient.
const TOLERANCE = 0.05;

/** @param {NdArray} after @param {NdArray} before @param {Float32Array[]} directions */
function sketch({ data: after }, { data: before }, directions) {
  // The directions repeat every PERIOD values, so the change is first summed in pieces of that length.
  const folded = new Float64Array(PERIOD);
  let [squares, changeSquares] = [0, 0];
  for (let at = 0; at < before.length; at++) {
    const old = Number(before[at]);
    const change = Number(after[at]) - old;
    squares += old * old;
    changeSquares += change * change;
    folded[at % PERIOD] += change;
  }
  // Uniform values, less 0.5 and times the square root of 12, have a mean of 0 and a variance of 1.
  const projections = directions.map(
    (direction) => Math.sqrt(12) * folded.reduce((sum, value, at) => sum + value * (direction[at] - 0.5), 0),
  );
  return [Math.sqrt(squares), Math.sqrt(changeSquares), ...projections];
}

/**
 * Train on the case, and return this trainer's answer.
 * @param {Pick<import("./trainer.js").Trainer, "start" | "step" | "weights">} trainer
 * @param {Manifest} manifest @param {KnownAnswer} known @returns {Promise<Answer>}
 */
export async function solve(trainer, manifest, known) {
  const before = madeUpWeights(manifest, known);
  await trainer.start(before, known.recipe);
  const losses = [];
  // The seed moves in steps of 2, so that it stays odd or even: see `madeUpBatch`.
  for (let step = 0; step < STEPS; step++)
    losses.push(await trainer.step(madeUpBatch(manifest, ROWS, known.seed + 2 * step)));
  const directions = [0, 1, 2].map((seed) => pattern(seed));
  return { losses, sketches: (await trainer.weights()).map((after, at) => sketch(after, before[at], directions)) };
}

/**
 * Return whether each value is near the expected one. NaN is near nothing.
 * @param {number[]} values @param {number[]} expected @param {number} relative @param {number} absolute
 */
function areClose(values, expected, relative, absolute) {
  return expected.every((each, at) => Math.abs(values[at] - each) <= absolute + relative * Math.abs(each));
}

/**
 * Return the norm of each tensor's update, against which errors are measured. A tensor that barely changes gets extra
 * room: for the rounding of its own values, and for noise in proportion to the largest change of any parameter.
 * @param {Manifest} manifest @param {Answer} known
 */
function updateSizes(manifest, { sketches }) {
  const largest = Math.max(...sketches.slice(0, manifest.parameters.length).map(([, change]) => change));
  return sketches.map(([norm, change]) => change + 100 * EPSILON * norm + 0.005 * largest);
}

/**
 * Compare the answers of a quantised graph, in which rounding makes every single projection noisy. The noise hardly
 * changes an update's norm, so that is checked for each tensor. The direction is checked over all of them.
 * @param {Manifest} manifest @param {Answer} given @param {Answer} known @param {number} tolerance
 */
function findQuantizedError(manifest, given, known, tolerance) {
  if (!areClose(given.losses, known.losses, tolerance / 4, tolerance / 10)) return "the loss";
  const sizes = updateSizes(manifest, known);
  let squares = 0;
  for (const [at, { name }] of manifest.parameters.entries()) {
    const [, normError, ...errors] = known.sketches[at].map((value, place) => given.sketches[at][place] - value);
    const size = sizes[at] + 1e-30;
    if (!(Math.abs(normError) / size <= tolerance)) return `the update of ${name}`;
    // Each projection of an error is about as large as that error's norm.
    squares += errors.reduce((sum, error) => sum + (error / size) ** 2, 0) / errors.length;
  }
  return Math.sqrt(squares / manifest.parameters.length) <= tolerance ? null : "the direction of the update";
}

/**
 * Return what differs between the `given` answer and the `known` one, or null if they agree.
 * @param {Manifest} manifest @param {Answer} given @param {KnownAnswer} known
 */
export function findError(manifest, given, known) {
  if (typeof known.tolerance === "number") return findQuantizedError(manifest, given, known, known.tolerance);
  if (!areClose(given.losses, known.losses, TOLERANCE / 50, 1e-6)) return "the loss";
  const sizes = updateSizes(manifest, known);
  const wrong = weightsOf(manifest).find(
    (_, at) => !areClose(given.sketches[at].slice(1), known.sketches[at].slice(1), 0, TOLERANCE * sizes[at]),
  );
  return wrong ? `the update of ${wrong.name}` : null;
}
