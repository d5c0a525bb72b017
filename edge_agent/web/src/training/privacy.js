/** What a session does under privacy terms: it clips its update, and sends no other figure that comes from the data. */

import { SessionError } from "./errors.js";
import { trainingRecipe } from "./files.js";
import { Split } from "./split.js";
import { floatsOf, normOf, scale } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Manifest} from "../manifest.js"
 * @import {Assign} from "../protocol/types.js"
 */

// Clipping aims this far below the norm, so that float32's rounding cannot carry an update over it.
const MARGIN = 1 - 1e-6;

/** Scale arrays in place, so that their joint L2 norm is at most `clipNorm`. With NaN, they become zeros. @param {readonly NdArray[]} changes @param {number} clipNorm */
export function clip(changes, clipNorm) {
  const norm = normOf(changes);
  if (!Number.isFinite(norm)) {
    for (const change of changes) floatsOf(change).fill(0);
  } else if (norm > MARGIN * clipNorm) {
    scale(changes, (MARGIN * clipNorm) / norm);
  }
}

/** Decline a session whose settings would undo its own privacy terms. @param {Assign} assign @param {Manifest} manifest */
export function checkTerms(assign, manifest) {
  const terms = assign.privacy;
  if (!terms) return;
  const recipe = trainingRecipe(assign);
  if (assign.recipe.holdout || (terms.mechanism && recipe && !recipe.steps)) {
    throw new SessionError(
      "declined",
      "declined: holding rows out, or training by epochs, would show how many rows it has",
    );
  }
  if (!terms.mechanism || assign.final) return;
  if (new Split(manifest, assign.personal?.local ?? []).shared.buffers.length) {
    throw new SessionError(
      "declined",
      "declined: differential privacy cannot cover buffers that training changes, as they are not clipped",
    );
  }
}
