/** Interrupts an `Engine`'s endless session in several ways, for the tests in tests/web. */

import { CAPABILITIES, Engine } from "../../src/engine.js";
import { asSessionError } from "../../src/training/errors.js";
import { engineWith, requestFor } from "./engine_device.js";

/** Call `interrupt` once training is under way, and then run a short session. Count the workers that were started. */
async function interrupted(call, interrupt) {
  const workers = [];
  const RealWorker = Worker;
  globalThis.Worker = class extends RealWorker {
    constructor(...args) {
      super(...args);
      workers.push(this);
    }
  };
  const engine = new Engine({ runtimeUrl: "/vendor", threads: 1 });
  try {
    const request = await requestFor(call);
    const controller = new AbortController();
    const onProgress = ({ steps }) => steps && interrupt({ engine, controller, worker: workers[0] });
    const error = await engine.run(request, onProgress, controller.signal).catch((error) => error.kind ?? error.name);
    request.assign.recipe.steps = 2;
    return { error, nextSteps: (await engine.run(request)).offer.steps, workers: workers.length };
  } finally {
    engine.close();
    globalThis.Worker = RealWorker;
  }
}

export const cancel = (call) => interrupted(call, ({ controller }) => controller.abort());

export const close = (call) => interrupted(call, ({ engine }) => engine.close());

/** The worker meets an uncaught error, as it cannot read this message. */
export const crash = (call) => interrupted(call, ({ worker }) => worker.postMessage(null));

/** The worker never answers again, as in a step that takes very long. */
export const hang = (call) =>
  interrupted(call, ({ controller, worker }) => {
    worker.terminate();
    controller.abort();
  });

/** Return the memory that the worker is allowed in a session whose allocation fails, and in the next. */
export async function limitsAroundFailedAllocation(call) {
  const limits = [];
  const RealWorker = Worker;
  globalThis.Worker = class extends EventTarget {
    postMessage({ settings }) {
      limits.push(settings.memoryBytes);
      const failure = asSessionError(new RangeError("Array buffer allocation failed"), false);
      this.dispatchEvent(new MessageEvent("message", { data: { kind: "failure", failure } }));
    }
    terminate() {}
  };
  try {
    const engine = new Engine({ runtimeUrl: "/vendor/", memoryBytes: call.memoryBytes });
    for (let session = 0; session < 2; session++) await engine.run(await requestFor(call)).catch(() => {});
    engine.close();
    return limits;
  } finally {
    globalThis.Worker = RealWorker;
  }
}

/** Return the detail of the error of a session that is run although `screen` would refuse it. */
export async function withoutScreening(call) {
  const run = engineWith(null).run(await requestFor(call));
  return run.then(
    () => "",
    (error) => error.detail,
  );
}

export const capabilities = () => CAPABILITIES;
