/** Which of a bundle's graphs and files a session uses. */

import { EVAL_GRAPH, FROZEN_FILE, graphFile, PREDICT_GRAPH, PREFIX_GRAPH, suffixFile } from "../manifest.js";
import { usesData } from "../protocol/messages.js";
import { totalBytes } from "./tensors.js";

/**
 * @import {Manifest, StepKind} from "../manifest.js"
 * @import {Assign, BlobRef, Recipe} from "../protocol/types.js"
 */

/** Return whether a step needs more than the SGD that is built into the graphs. @param {Recipe} recipe */
export function needsGradients(recipe) {
  return recipe.optimizer !== "sgd" || recipe.clip_norm !== null;
}

/** Return which training graph to use. "sgd" is plain SGD, in less memory. @param {Recipe} recipe @returns {StepKind} */
export function stepKind(recipe) {
  return recipe.momentum || recipe.weight_decay || recipe.proximal_mu || needsGradients(recipe) ? "momentum" : "sgd";
}

/** Return the recipe that the session may train by, or null if it does not train. @param {Assign} assign */
export function trainingRecipe(assign) {
  if (assign.final) return assign.personal?.uses_data ? assign.personal.fine_tuning : null;
  return assign.only_scores ? null : assign.recipe;
}

/** Return the file that is run for the graph `name`: with a frozen prefix, its suffix. @param {Manifest} manifest @param {string} name */
export function fileToRun(manifest, name) {
  return manifest.prefix ? suffixFile(name) : name;
}

/**
 * Return the manifest of the graphs that train and score. With a frozen prefix, those are a model whose inputs are the
 * prefix's features, so that training and scoring need not know about the cut.
 *
 * @param {Manifest} manifest @returns {Manifest}
 */
export function afterPrefix(manifest) {
  const { prefix, accumulation } = manifest;
  if (!prefix) return manifest;
  const forward = prefix.suffix_eval_bytes; // all that an earlier bundle says of the suffix's memory
  return {
    ...manifest,
    inputs: prefix.features,
    train_bytes: prefix.suffix_train_bytes ?? { sgd: forward, momentum: forward },
    eval_bytes: forward,
    // The features cannot stand in for an input that the loss's divisors read.
    accumulation: accumulation?.inputs.length ? null : accumulation,
    prefix: null,
    images: null,
  };
}

/** Return the graph that predicts. A bundle without one makes do with that for evaluation. @param {Manifest} manifest */
export function predictionGraph(manifest) {
  return PREDICT_GRAPH in manifest.files ? PREDICT_GRAPH : EVAL_GRAPH;
}

/** Return the frozen tensors that the graphs read, or all of them as one file for an older bundle. @param {Manifest} manifest @returns {BlobRef[]} */
export function frozenFiles(manifest) {
  if (!manifest.frozen_hashes.length) return manifest.frozen.length ? [manifest.files[FROZEN_FILE]] : [];
  const files = manifest.frozen_hashes.flatMap((sha256, index) =>
    sha256 ? [{ sha256, size_bytes: totalBytes([manifest.frozen[index]]) }] : [],
  );
  return distinct(files);
}

/** Return the files that a model needs to predict, besides its manifest and weights. @param {Manifest} manifest */
export function predictionFiles(manifest) {
  return distinct([manifest.files[predictionGraph(manifest)], ...frozenFiles(manifest)]);
}

/** Return the names of the graphs that a session runs. @param {Assign} assign @param {Manifest} manifest */
export function sessionGraphs(assign, manifest) {
  const recipe = trainingRecipe(assign);
  const names = recipe ? [graphFile(stepKind(recipe))] : [];
  if (usesData(assign) && assign.recipe.holdout) names.push(EVAL_GRAPH);
  if (manifest.prefix && names.length) return [PREFIX_GRAPH, ...names.map(suffixFile)];
  return names;
}

/**
 * Return the files that a session needs, besides the manifest and the weights. They include `predictionFiles`, so that
 * the latest weights can predict before the run has ended.
 *
 * @param {Assign} assign @param {Manifest} manifest
 */
export function filesNeeded(assign, manifest) {
  const graphs = sessionGraphs(assign, manifest).map((name) => manifest.files[name]);
  return distinct([...graphs, ...predictionFiles(manifest)]);
}

/** @param {BlobRef[]} files */
function distinct(files) {
  return [...new Map(files.map((file) => [file.sha256, file])).values()];
}
