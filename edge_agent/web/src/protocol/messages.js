/**
 * The protocol's limits, and a parser for each JSON message that a device receives.
 *
 * @import { Parser } from "./schema.js"
 * @import { Assign, PrivacyTerms, Recipe } from "./types.js"
 */

import * as is from "./schema.js";

export const DEFAULT_DATASET = "default";
export const CHUNK_BYTES = 120 * 1024;
export const MAX_WANTED_CHUNKS = 32;

const DEFAULT_LR = { sgd: 0.05, adamw: 0.001 };
const MAX_MASKED_SUM = 2 ** 29;

const blob = is.object({ sha256: is.sha256, size_bytes: is.wholeBetween(0, 2 ** 32) });
const flag = is.orElse(is.boolean, false);
const detail = is.orElse(is.text, "");
const positiveCount = is.wholeBetween(1, 2 ** 53);
const beta = is.where(is.between(0, 1), "below 1", (value) => value < 1);
const encoding = is.orElse(is.oneOf("none", "fp16", "int8"), "none");

const recipeFields = is.object({
  batch_size: is.orElse(positiveCount, 32),
  steps: is.optional(positiveCount),
  epochs: is.optional(positiveCount),
  lr: (value) => (value === undefined ? null : is.amount(value)),
  momentum: is.orElse(is.between(0, 1), 0),
  weight_decay: is.orElse(is.amount, 0),
  proximal_mu: is.orElse(is.amount, 0),
  holdout: is.orElse(is.between(0, 0.9), 0),
  optimizer: is.orElse(is.oneOf("sgd", "adamw"), "sgd"),
  beta1: is.optional(beta),
  beta2: is.optional(beta),
  eps: is.optional(is.between(1e-30, 1)),
  clip_norm: is.optional(is.positiveUpTo(1e9)),
  flip: flag,
  crop: is.orElse(is.between(0, 0.9), 0),
});

/** @type {Parser<Recipe>} */
const recipe = (value) => {
  const given = recipeFields(value);
  if (given.steps && given.epochs) throw new is.SchemaError("has both steps and epochs");
  const hasAdamKeys = [given.beta1, given.beta2, given.eps].some((setting) => setting !== null);
  if (given.optimizer === "adamw" ? given.momentum > 0 : hasAdamKeys) {
    throw new is.SchemaError("has a setting of the other optimizer");
  }
  return { ...given, lr: given.lr ?? DEFAULT_LR[given.optimizer] };
};

const versions = is.wholeBetween(1, 100_000);
const mechanism = is.where(
  is.object({
    noise_multiplier: is.between(1e-9, 1e7),
    versions,
    max_participations: versions,
    min_separation: versions,
    theta: is.orElse(is.listOf(is.positiveUpTo(1), 8), []),
    omega: is.orElse(is.listOf(is.between(0, 1), 8), []),
  }),
  "a theta for each omega, and omegas that add up to at most 1",
  // The margin is for the rounding of this sum.
  ({ theta, omega }) => theta.length === omega.length && omega.reduce((sum, weight) => sum + weight, 0) <= 1 + 1e-12,
);

// A browser does not mask, so it reads these terms only to turn the session down.
const masking = is.object({
  keepers: is.listOf(is.string, 8),
  min_devices: is.count,
  max_devices: is.count,
  scale: is.wholeBetween(1, MAX_MASKED_SUM),
  by_examples: flag,
});

/** @type {Parser<PrivacyTerms>} */
const privacy = is.where(
  is.object({
    clip_norm: is.optional(is.between(1e-9, 1e9)),
    mechanism: is.optional(mechanism),
    masking: is.optional(masking),
  }),
  "given a clip_norm with a mechanism",
  (terms) => terms.mechanism === null || terms.clip_norm !== null,
);

const personal = is.object({
  local: is.orElse(is.listOf(is.count), []),
  fine_tuning: is.optional(recipe),
  only_if_untrained: flag,
  uses_data: flag,
});

const compression = is.object({ upload: encoding, download: encoding, error_feedback: is.orElse(is.boolean, true) });

/** @type {Parser<Assign>} */
export const parseAssign = is.object({
  run: is.name,
  session: is.name,
  version: is.count,
  manifest: blob,
  weights: blob,
  recipe,
  seed: is.count,
  lease_s: is.positiveUpTo(1e9),
  compression: is.orElse(compression, {}),
  residual_of: is.optional(is.name),
  only_scores: flag,
  instance: is.optional(is.name),
  transforms: is.orElse(is.listOf(is.name), []),
  statistics: is.orElse(is.listOf(is.oneOf("class_counts", "errors")), []),
  final: is.optional(is.name),
  personal: is.optional(personal),
  privacy: is.optional(privacy),
  participations: is.optional(is.count),
  scale: is.optional(is.positiveUpTo(MAX_MASKED_SUM)),
  dataset: is.orElse(is.name, DEFAULT_DATASET),
  task: is.optional(is.name),
});

/** The parser of each kind. */
export const PARSERS = {
  call: is.object({ run: is.name, has_census: flag }),
  noted: is.object({ instance: is.name, serial: is.count, census: is.name, delay_s: is.amount, refresh_s: is.amount }),
  census: is.object({ name: is.name }),
  probe: is.object({ instance: is.name, retry: is.optional(is.name) }),
  refusal: is.object({ instance: is.name, detail }),
  assign: parseAssign,
  release: is.object({ session: is.name, verdict: is.name, detail }),
  receipt: is.object({
    session: is.name,
    energy_j: is.optional(is.number),
    co2e_g: is.optional(is.number),
    is_imputed: is.optional(is.boolean),
  }),
  want: is.object({ sha256: is.sha256, chunks: is.listOf(is.count, MAX_WANTED_CHUNKS) }),
};

/** Return whether a session works on the device's data, and so needs the training conditions. @param {Assign} assign */
export function usesData(assign) {
  return assign.final === null || Boolean(assign.personal?.uses_data);
}
