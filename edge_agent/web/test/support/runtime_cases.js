/** Runs bundles for tests/web/test_runtime*.py, under Node or in a worker, and reports what came out. */

import {
  EVAL_GRAPH,
  FROZEN_FILE,
  graphFile,
  PREDICT_GRAPH,
  PREFIX_GRAPH,
  parseManifest,
  splitTensors,
  suffixFile,
  weightsOf,
} from "../../src/manifest.js";
import { named, Runtime } from "../../src/runtime/index.js";
import { madeUpBatch } from "../../src/runtime/made_up.js";

const IS_NODE = typeof location === "undefined";

export function loadRuntime(options = {}) {
  const folder = IS_NODE
    ? new URL("../../../../node_modules/onnxruntime-web/dist/", import.meta.url)
    : new URL("/vendor/", location.href);
  return Runtime.load({ runtimeUrl: folder.href, ...options });
}

/** Read a file by its path, which in a browser is one on the test's site. */
export async function read(path) {
  if (IS_NODE) return new Uint8Array(await (await import("node:fs/promises")).readFile(path));
  return new Uint8Array(await (await fetch(path)).arrayBuffer());
}

/** Return the model for `withTrainer` with its first weights. If the bundle has been cut, it is the suffix. */
export async function openModel(runtime, folder, kind) {
  const manifest = parseManifest(await read(`${folder}/manifest.json`));
  await runtime.requireExactIntegers(manifest);
  const weights = splitTensors(weightsOf(manifest), await read(`${folder}/weights.bin`));
  const frozen = splitTensors(manifest.frozen, await read(`${folder}/${FROZEN_FILE}`));
  const prefix =
    manifest.prefix && (await runtime.openPrefix(await read(`${folder}/${PREFIX_GRAPH}`), manifest, frozen));
  const graph = await read(`${folder}/${prefix ? suffixFile(graphFile(kind)) : graphFile(kind)}`);
  return { manifest, kind, graph, frozen, prefix, weights };
}

/** Return the made-up batch of this step, as the model's trainer takes it. */
export async function batchFor({ manifest, kind, prefix }, rows, step) {
  const batch = madeUpBatch(manifest, rows, (manifest.known_answers[kind]?.seed ?? 0) + 2 * step);
  if (!prefix) return batch;
  const features = await prefix.run(named("d", batch.slice(0, manifest.inputs.length)));
  return [...Object.values(features), ...batch.slice(manifest.inputs.length)];
}

/** Return an array as JSON can hold it, with its bytes in Base64. */
export function encoded({ dtype, shape, data }) {
  const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  let text = "";
  for (let at = 0; at < bytes.length; at += 8192) text += String.fromCharCode(...bytes.subarray(at, at + 8192));
  return { dtype, shape, base64: btoa(text) };
}

/** Take steps with batches of these `rows`. `afterStep` may disturb the session. */
export function train(runtime, model, local, rows, afterStep = () => {}) {
  return runtime.withTrainer(model, async (trainer) => {
    await trainer.start(model.weights, local);
    const losses = [];
    for (const [step, count] of rows.entries()) {
      losses.push(await trainer.step(await batchFor(model, count, step)));
      await afterStep(trainer, step);
    }
    return { label: trainer.label, losses, weights: (await trainer.weights()).map(encoded) };
  });
}

/** Return every output of the graphs that score and predict, by file and name. */
async function infer(runtime, folder, { manifest, weights, frozen }, rows) {
  const batch = madeUpBatch(
    { ...manifest, train_noise: manifest.eval_noise },
    rows,
    manifest.known_answers.sgd?.seed ?? 0,
  );
  const results = {};
  for (const name of [EVAL_GRAPH, PREDICT_GRAPH].filter((each) => each in manifest.files)) {
    const graph = await runtime.open(await read(`${folder}/${name}`));
    const feeds = { ...named("d", batch), ...named("w", weights), ...named("f", frozen) };
    const outputs = await graph.run(feeds);
    results[name] = Object.fromEntries(Object.entries(outputs).map(([key, array]) => [key, encoded(array)]));
    await graph.close();
    if (name === EVAL_GRAPH && manifest.scoring) results.finish = await finish(runtime, manifest.scoring, outputs);
  }
  if (manifest.accumulation) await (await runtime.open(manifest.accumulation.divisors)).close();
  return results;
}

async function finish(runtime, scoring, outputs) {
  const parts = scoring.parts.map(({ combine }, index) => {
    const part = outputs[`p${index}`];
    return combine === "size" ? { dtype: "float32", shape: [Number(part.data[0]), 0], data: new Float32Array() } : part;
  });
  const graph = await runtime.open(scoring.finish);
  const figures = await graph.run(named("p", parts)).finally(() => graph.close());
  return Object.fromEntries(Object.entries(figures).map(([key, array]) => [key, encoded(array)]));
}

/** Train each bundle with each recipe, then score and predict. A bundle that fails gives its error. */
export default async function ({ folders, recipes, rows, options }) {
  const runtime = await loadRuntime(options);
  const results = [];
  for (const folder of folders) {
    try {
      const trained = [];
      let model;
      for (const { kind, local } of recipes) {
        model = await openModel(runtime, folder, kind);
        trained.push(await train(runtime, model, local, rows));
        await model.prefix?.close();
      }
      results.push({ trained, inferred: await infer(runtime, folder, model, rows[0]), gpuFailure: runtime.gpuFailure });
    } catch (error) {
      results.push({ error: `${error.constructor.name}: ${error.message}` });
    }
    runtime.gpuFailure = null;
  }
  return results;
}
