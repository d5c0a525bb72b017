/** What this library can do, and the checks that decline a session before its model is downloaded. */

import { checkAugmentation, checkSteps } from "../data/index.js";
import { weightsOf } from "../manifest.js";
import { usesData } from "../protocol/messages.js";
import { encodedBytes } from "./compression.js";
import { SessionError } from "./errors.js";
import { sessionGraphs, trainingRecipe } from "./files.js";
import { StepMemory, scoringBudgetBytes } from "./memory.js";
import { checkTerms } from "./privacy.js";

/**
 * @import {Manifest} from "../manifest.js"
 * @import {Assign} from "../protocol/types.js"
 */

const RECIPE_KEYS = [
  ...["batch_size", "steps", "epochs", "lr", "momentum", "weight_decay", "proximal_mu", "holdout"],
  ...["optimizer", "beta1", "beta2", "eps", "clip_norm", "flip", "crop"],
];

/** The capabilities of `docs/protocol.md` that a browser states. */
export const CAPABILITIES = Object.freeze([
  ...RECIPE_KEYS.map((key) => `local.${key}`),
  "bundle.int8",
  "bundle.free_length",
  "compression.fp16",
  "compression.int8",
  "compression.error_feedback",
  "personal.local",
  "privacy.terms",
  "score.class_counts",
  "score.errors",
  "runtime.onnx",
  "final_model",
]);

/** Return the capabilities that a session needs and a browser lacks. @param {Assign} assign @param {Manifest} manifest */
function lacking(assign, manifest) {
  const names = manifest.table ? ["bundle.table"] : [];
  if (!assign.final) {
    names.push(...assign.transforms.map((name) => `transform.${name}`));
    if (assign.privacy?.masking) names.push("privacy.masking");
  }
  if (!sessionGraphs(assign, manifest).every((name) => name in manifest.files)) names.push("runtime.executorch");
  return names;
}

/**
 * Throw if the session is sure to fail or to be declined, whatever the data.
 *
 * @param {Assign} assign @param {Manifest} manifest @param {number} minRows @param {number} memoryBytes
 */
export function screen(assign, manifest, minRows, memoryBytes) {
  const names = lacking(assign, manifest);
  if (names.length) throw new SessionError("unusable", `it lacks ${names.join(", ")}, which this task needs`);
  if (assign.weights.size_bytes !== encodedBytes(manifest, assign.compression.download)) {
    throw new SessionError("unusable", "the weights do not have the size that the manifest gives");
  }
  if (assign.personal?.local.some((position) => position >= weightsOf(manifest).length)) {
    throw new SessionError("unusable", "a local tensor is not in the manifest");
  }
  if (usesData(assign)) checkTerms(assign, manifest);
  if (assign.final) return; // a device keeps the model whatever its data and memory

  // The data is not known yet, so try the least that there could be.
  if (assign.recipe.holdout) scoringBudgetBytes(manifest, memoryBytes, () => manifest.min_length);
  const recipe = trainingRecipe(assign);
  if (!recipe) return;
  checkSteps(recipe, manifest.min_batch, minRows);
  checkAugmentation(manifest, recipe);
  const memory = new StepMemory(manifest, recipe, memoryBytes);
  // A batch smaller than the row floor is a whole dataset, which would be declined anyway.
  if (assign.privacy?.mechanism) memory.planWithoutData();
  else memory.plan(Math.max(minRows, manifest.min_batch), () => manifest.min_length);
}
