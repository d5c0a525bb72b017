/**
 * Makes a session's update:
 *
 *     score the held-out rows -> train -> delta -> clipping -> encoding
 *
 * Local tensors replace the received ones for scoring and training, and are taken out before the delta, so no later
 * stage sees them. Under differential privacy a session sends zeros where another would fail on its data, as the
 * failure itself would tell the coordinator something.
 */

import { zeros } from "../arrays.js";
import { tooLittleWork } from "../data/index.js";
import { weightsOf } from "../manifest.js";
import { encode, encodeWithFeedback, keepsResidual } from "./compression.js";
import { asSessionError, DivergedError, mayComeFromData, SessionError } from "./errors.js";
import { hasDiverged } from "./loop.js";
import { clip } from "./privacy.js";
import { areBelow, pack, subtract, totalBytes, unpack } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Rows} from "../data/types.js"
 * @import {Bytes} from "../protocol/types.js"
 * @import {Session} from "./session.js"
 * @import {SessionResult} from "./types.js"
 */

/**
 * @typedef {{changes: NdArray[], local: Bytes | null}} Outcome The shared tensors' changes, and any new local tensors.
 */

/** @param {Session} session @param {Rows} data @param {Rows | null} heldOut @returns {Promise<Partial<SessionResult>>} */
export async function makeUpdate(session, data, heldOut) {
  const { assign, split } = session;
  const offer = { rows: data.size, score: heldOut && (await session.score(heldOut, session.personalWeights())) };
  if (assign.only_scores) return { offer };
  const { changes, local } = await (session.hidesData ? changesOrZeros : trainedChanges)(session, data);
  if (assign.privacy?.clip_norm) clip(changes.slice(0, split.shared.parameters.length), assign.privacy.clip_norm);
  return { offer, local, ...encoded(session, changes) };
}

/** @param {Session} session @param {Rows} data @returns {Promise<Outcome>} */
async function trainedChanges(session, data) {
  const { assign, split } = session;
  const { weights, work, firstLoss, meetsFloor } = await session.train(data, assign.recipe);
  if (!meetsFloor) throw tooLittleWork(assign.recipe, session.minRows);
  if (!work.steps) throw new SessionError("training", "every label of its rows is ignored");
  if (!areBelow(weights)) throw new DivergedError();

  const own = split.localOf(weights);
  let local = own.length ? pack(own) : null;
  if (local && hasDiverged(own, firstLoss, work.loss)) {
    session.notes.push("Training diverged, so this device's own part of the model stays as it was.");
    local = null;
  }
  let position = 0;
  for (const received of session.received()) subtract(weights[position++], received);
  return { changes: split.sharedOf(weights), local };
}

/** @param {Session} session @param {Rows} data @returns {Promise<Outcome>} */
async function changesOrZeros(session, data) {
  try {
    return await trainedChanges(session, data);
  } catch (error) {
    if (!session.hasBegun || !mayComeFromData(error)) throw error;
    const { message } = asSessionError(error, true);
    const cause = message.replace(/\.$/, "");
    session.notes.push(`The update is all zeros, as under differential privacy this cannot be reported: ${cause}.`);
    return { changes: weightsOf(session.split.shared).map(({ dtype, shape }) => zeros(dtype, shape)), local: null };
  }
}

/** Return the bytes to upload and, under error feedback, the new residual. @param {Session} session @param {NdArray[]} changes */
function encoded({ assign, split, stored }, changes) {
  const { compression } = assign;
  if (!keepsResidual(compression)) return { delta: encode(split.shared, compression.upload, changes) };
  const tensors = weightsOf(split.shared);
  const earlier = assign.residual_of ? stored.residual : null;
  const residual = earlier?.length === totalBytes(tensors) ? unpack(tensors, earlier) : null;
  const delta = encodeWithFeedback(split.shared, compression.upload, changes, residual);
  return { delta, residual: pack(changes) };
}
