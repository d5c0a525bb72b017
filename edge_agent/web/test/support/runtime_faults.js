/** Cases for tests/web/test_runtime*.py in which something goes wrong, or in which the runtime's own state matters. */

import { named } from "../../src/runtime/index.js";
import { solve } from "../../src/runtime/known_answer.js";
import { madeUpBatch, madeUpWeights } from "../../src/runtime/made_up.js";
import { batchFor, encoded, loadRuntime, openModel, read, train } from "./runtime_cases.js";

const described = (error) => ({ kind: error.constructor.name, message: error.message, detail: error.detail });

/** Replace a method for as long as `use` runs. `replace` is given the original. */
async function patched(owner, name, replace, use) {
  const original = owner[name];
  owner[name] = replace(original);
  try {
    return await use();
  } finally {
    owner[name] = original;
  }
}

const CASES = {
  async madeUp(runtime, model) {
    const { manifest, kind } = model;
    const known = manifest.known_answers[kind];
    return {
      batches: [0, 1].map((seed) => madeUpBatch(manifest, 4, seed).map(encoded)),
      weights: madeUpWeights(manifest, known).map(encoded),
      answer: await runtime.withTrainer(model, (trainer) => solve(trainer, manifest, known)),
    };
  },

  descents(runtime, model, { local }) {
    return runtime.withTrainer(model, async (trainer) => {
      const batch = await batchFor(model, 6, 0);
      await trainer.start(model.weights, local); // neither this momentum nor an earlier call may leave a trace
      await trainer.step(batch);
      await trainer.descents(model.weights, await batchFor(model, 3, 1));
      const { loss, descents, buffers } = await trainer.descents(model.weights, batch);
      return { loss, descents: descents.map(encoded), buffers: buffers.map(encoded) };
    });
  },

  async wrongAnswer(runtime, model, { local }) {
    model.manifest.known_answers[model.kind].sketches[0][2] += 1000;
    return train(runtime, model, local, [4]).catch(described);
  },

  /** A step on a negative index fails, and the trainer then goes on as if it had not been tried. */
  badIndex(runtime, model, { local, rows }) {
    let error;
    const tryBadStep = async (trainer) => {
      const batch = await batchFor(model, 4, 0);
      batch[0].data[1] = -batch[0].data[1].constructor(77);
      error = await trainer.step(batch).catch(described);
    };
    return train(runtime, model, local, rows, tryBadStep).then((trained) => ({ ...trained, error }));
  },

  /** Return the size of the heap after each of many sessions, and how many copies of frozen tensors it holds. */
  async memory(runtime, model, { local, folder }) {
    const [heapBytes, frozenCopies] = [[], []];
    let backend;
    for (let session = 0; session < 30; session++) {
      await train(runtime, model, local, [4, 4, 4]);
      const graph = await runtime.open(await read(`${folder}/evaluate.onnx`));
      const batch = await batchFor(model, 4, 0);
      await graph.run({ ...named("d", batch), ...named("w", model.weights), ...named("f", model.frozen) });
      backend = graph.backend;
      heapBytes.push(backend.api.HEAPU8.length);
      frozenCopies.push(backend.frozen.size);
      await graph.close();
    }
    await runtime.unload();
    return { heapBytes, frozenCopies, left: backend.frozen.size };
  },

  async threads(runtime, model, { local, rows }) {
    return { ...(await train(runtime, model, local, rows)), threads: runtime.threads };
  },

  /** The binary does not arrive at first, and then does. */
  async offlineAtFirst(runtime, model, { local, rows }) {
    const offline = () => () => Promise.reject(new TypeError("Failed to fetch"));
    const error = await patched(globalThis, "fetch", offline, () => train(runtime, model, local, rows)).catch(
      described,
    );
    return { ...(await train(runtime, model, local, rows)), error };
  },

  /** The device is lost after the first step, or with `midStep` while the second is waiting for it. */
  async lostGpu(runtime, model, { local, rows, midStep }) {
    const labels = [];
    let device;
    let isDue = false;
    const noteDevice = (original) =>
      async function (...options) {
        device = await original.apply(this, options);
        return device;
      };
    const loseWhileWaiting = (original) =>
      function (...options) {
        const mapped = original.apply(this, options);
        if (isDue) device.destroy();
        return mapped;
      };
    const afterStep = (trainer) => {
      labels.push(trainer.label);
      isDue = true;
      if (!midStep) device.destroy();
    };
    const trained = await patched(GPUAdapter.prototype, "requestDevice", noteDevice, () =>
      patched(GPUBuffer.prototype, "mapAsync", loseWhileWaiting, () => train(runtime, model, local, rows, afterStep)),
    );
    return { ...trained, labels, gpuFailure: runtime.gpuFailure };
  },

  /** The GPU gives no device. */
  async refusingGpu(runtime, model, { local, rows }) {
    const refuse = () => () => Promise.reject(new DOMException("no device", "OperationError"));
    const trained = await patched(GPUAdapter.prototype, "requestDevice", refuse, () =>
      train(runtime, model, local, rows),
    );
    return { ...trained, gpuFailure: runtime.gpuFailure };
  },

  /** The GPU's exponential function is wrong, which raises no error. */
  async wrongGpu(runtime, model, { local, rows }) {
    const miscompile = (original) =>
      function (shader) {
        return original.call(this, { ...shader, code: shader.code.replace(/\bexp\(/g, "exp2(") });
      };
    const trained = await patched(GPUDevice.prototype, "createShaderModule", miscompile, () =>
      train(runtime, model, local, rows),
    );
    return { ...trained, gpuFailure: runtime.gpuFailure };
  },
};

export default async function (request) {
  const runtime = await loadRuntime(request.options);
  return CASES[request.name](runtime, await openModel(runtime, request.folder, request.kind), request);
}
