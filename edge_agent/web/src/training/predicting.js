/** Runs a model on examples that need no labels. */

import { zeros } from "../arrays.js";
import { lengthOf, shapeAt } from "../manifest.js";
import { predict } from "../prediction/predict.js";
import { named } from "../runtime/index.js";
import { decode } from "./compression.js";
import { SessionError } from "./errors.js";
import { predictionGraph } from "./files.js";
import { rowsAtOnce, scoringBudgetBytes } from "./memory.js";
import { drawNoise, wholeNoise } from "./noise.js";
import { Random } from "./random.js";
import { Split } from "./split.js";
import { readContent } from "./tensors.js";

/**
 * @import {NdArray} from "../arrays.js"
 * @import {Checkpoint} from "../data/types.js"
 * @import {Bundle} from "./bundle.js"
 * @import {PredictionRequest} from "./types.js"
 */

/** @param {Bundle} bundle @param {PredictionRequest} request @param {number} memoryBytes @param {Checkpoint} checkpoint */
export async function runPrediction(bundle, { weights, encoding = "none", local, examples }, memoryBytes, checkpoint) {
  const { manifest } = bundle;
  // The prediction graph is the whole model, with no cut after a frozen prefix.
  const budgetBytes = scoringBudgetBytes({ ...manifest, prefix: null }, memoryBytes, () => manifest.min_length);
  let tensors = [...decode(manifest, encoding, await readContent(weights))];
  if (local) tensors = new Split(manifest, local.positions).withLocal(tensors, await readContent(local.bytes));
  const model = { ...named("f", await bundle.frozen()), ...named("w", tensors) };
  const graph = await bundle.graph(predictionGraph(manifest));
  const outputs = graph.outputs.filter((name) => /^output\d*$/.test(name));
  if (!manifest.prediction && !outputs.length && !graph.outputs.includes("predicted")) {
    throw new SessionError(
      "unusable",
      "the model's bundle has no graph that predicts; export it again, and train anew",
    );
  }

  const run = async (/** @type {NdArray[]} */ inputs) => {
    await checkpoint();
    const [rows, length] = [inputs[0].shape[0], lengthOf(manifest, inputs)];
    // Only the evaluation graph, which stands in for an older bundle's prediction graph, reads the target.
    const target = zeros(manifest.target.dtype, [rows, ...shapeAt(manifest.target, length)]);
    // A fixed seed makes a model that is random even in evaluation repeatable.
    const noise = drawNoise(manifest.eval_noise, rows, length, new Random(0)).map(wholeNoise);
    const feeds = { ...model, ...named("d", [...inputs, target, ...noise]) };
    const values = await graph.run(feeds, outputs.length ? outputs : ["predicted"]);
    return outputs.length ? outputs.map((name) => values[name]) : { labels: values.predicted };
  };
  return predict(examples, manifest, run, rowsAtOnce(manifest, null, budgetBytes));
}
