/** The browser's side of benchmarks/browser_step.py: a worker that starts a session, and times its steps on request. */

import { columnsOf, lengthOf } from "../../src/manifest.js";
import { madeUpBatch } from "../../src/runtime/made_up.js";
import { drawNoise, wholeNoise } from "../../src/training/noise.js";
import { Random } from "../../src/training/random.js";
import { loadRuntime, openModel } from "./runtime_cases.js";

let runtime;
let step;
let endSession;

async function start({ folder, kind, local, rows, threads }) {
  await endSession?.();
  runtime ??= await loadRuntime({ threads, gpu: "off" });
  const model = await openModel(runtime, folder, kind);
  const { manifest } = model;
  if (manifest.prefix) throw new Error("a model with a frozen prefix has no single step to compare");
  const batch = madeUpBatch(manifest, rows, manifest.known_answers[kind].seed).slice(0, columnsOf(manifest).length);
  const random = new Random(0);
  const noise = () => drawNoise(manifest.train_noise, rows, lengthOf(manifest, batch), random).map(wholeNoise);
  const [started, ended] = [Promise.withResolvers(), Promise.withResolvers()];
  const session = runtime.withTrainer(model, async (trainer) => {
    await trainer.start(model.weights, local);
    step = () => trainer.step([...batch, ...noise()]);
    started.resolve();
    await ended.promise;
  });
  endSession = () => {
    ended.resolve();
    return session;
  };
  await Promise.race([started.promise, session]);
  return { threads: runtime.threads };
}

async function takeTurn(durationS) {
  await step(); // the caches hold the other side's data
  const timesS = [];
  const endMs = performance.now() + durationS * 1000;
  do {
    const startMs = performance.now();
    await step();
    timesS.push((performance.now() - startMs) / 1000);
  } while (performance.now() < endMs);
  return { timesS };
}

self.onmessage = ({ data }) =>
  (data.start ? start(data.start) : takeTurn(data.turnS)).then(postMessage, (error) =>
    postMessage({ error: error.stack }),
  );
