/**
 * Makes a device's personal model from a run's final one:
 *
 *     score the global model -> put in the local tensors, and score -> fine-tune, and score
 *
 * Fine-tuning is undone if it diverges, or scores clearly worse than the model that it started from. A device that
 * lacks the memory to score or to fine-tune goes without, and still keeps the model. Only the scores are sent, so
 * fine-tuning itself needs no row floor.
 */

import { DivergedError, SessionError, TooLittleMemoryError } from "./errors.js";
import { hasDiverged } from "./loop.js";
import { pack } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Rows} from "../data/types.js"
 * @import {Personalisation, PersonalScores, Recipe, Score} from "../protocol/types.js"
 * @import {Session} from "./session.js"
 * @import {SessionResult} from "./types.js"
 */

const LOSS_TOLERANCE = 0.1; // the share by which fine-tuning may raise the held-out loss
/** @type {Readonly<PersonalScores>} */
const NO_SCORES = { as_received: null, with_local: null, fine_tuned: null, undone: null };

/**
 * Without `data` nothing is trained, and without `heldOut` nothing is scored. Throw if the local tensors would be left
 * untrained, as such a model must not replace the one that the device has.
 *
 * @param {Session} session @param {Personalisation} personal @param {Rows | null} data @param {Rows | null} heldOut
 * @returns {Promise<Partial<SessionResult>>}
 */
export async function personalise(session, personal, data, heldOut) {
  const scored = async (/** @type {NdArray[]} */ weights) => {
    try {
      return heldOut && (await session.score(heldOut, weights));
    } catch (error) {
      if (!(error instanceof TooLittleMemoryError)) throw error;
      session.notes.push(`Scoring is ${error.message}.`);
      return null;
    }
  };
  const hasOwn = session.split.fits(session.stored.local);
  let weights = hasOwn ? session.personalWeights() : null;
  let scores = { ...NO_SCORES, as_received: await scored([...session.received()]) };
  scores.with_local = weights && (await scored(weights));

  const recipe = hasOwn && personal.only_if_untrained ? null : personal.fine_tuning;
  const tuned = data && recipe && (await fineTune(session, data, recipe, scores));
  if (tuned) {
    scores.fine_tuned = await scored(tuned.weights);
    if (isClearlyWorse(scores.fine_tuned, scores.with_local ?? scores.as_received)) scores.undone = "worse";
    else weights = tuned.weights;
  }
  if (scores.undone) {
    const cause = scores.undone === "diverged" ? "diverged" : "made the model clearly worse";
    session.notes.push(`Fine-tuning ${cause}, and is undone.`);
  }
  // The change in a score says something of the rows that were trained on.
  if (tuned && !tuned.meetsFloor) scores = { ...NO_SCORES };
  if (personal.local.length && !hasOwn && !tuned) {
    throw new SessionError(
      "training",
      "it has not been able to train its local tensors, so the model is of no use to it",
    );
  }
  return { model: weights && pack(weights), offer: { personal: scores } };
}

/** Return the result of training, or null if there is none, with any cause in `scores`. @param {Session} session @param {Rows} data @param {Recipe} recipe @param {PersonalScores} scores */
async function fineTune(session, data, recipe, scores) {
  try {
    const trained = await session.train(data, recipe);
    if (hasDiverged(trained.weights, trained.firstLoss, trained.work.loss)) throw new DivergedError();
    return trained.work.steps ? trained : null;
  } catch (error) {
    if (error instanceof DivergedError) {
      scores.undone = "diverged";
    } else if (error instanceof TooLittleMemoryError) {
      session.notes.push(`Fine-tuning is ${error.message}.`);
      scores.lacks_memory = true;
    } else {
      throw error;
    }
    return null;
  }
}

/**
 * Return whether a model does clearly worse than another on the same rows. Without both scores, it does not.
 *
 * The numbers of right labels decide, if they differ by more than the root of both models' mistakes, which bounds the
 * standard error. Otherwise, as for any regression, worse is a loss over 10% higher.
 *
 * @param {Score | null} after @param {Score | null} before
 */
function isClearlyWorse(after, before) {
  if (!after || !before) return false;
  const mistakes = before.count - before.correct + (after.count - after.correct);
  if ((after.correct - before.correct) ** 2 > mistakes) return after.correct < before.correct;
  if (before.loss === null) return false;
  return after.loss === null || after.loss > before.loss + LOSS_TOLERANCE * Math.abs(before.loss);
}
