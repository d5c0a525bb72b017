/** The parts of the runtime that need no ONNX Runtime. tests/web/test_runtime.py has the rest. */

import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { parseManifest, splitTensors } from "../src/manifest.js";
import { ONNX_TYPES } from "../src/runtime/api.js";
import { CheckError, explained, GraphError, OutOfMemoryError } from "../src/runtime/errors.js";
import { isSoftware } from "../src/runtime/gpu.js";
import { readGraphFile } from "../src/runtime/graph_file.js";
import { findIntegerFault } from "../src/runtime/integer_check.js";
import { findError } from "../src/runtime/known_answer.js";
import { MersenneTwister } from "../src/runtime/mersenne_twister.js";
import { threadCount } from "../src/runtime/threads.js";

const SEEDED = { seed: 19, numRuns: 300 };

test("the Mersenne Twister gives NumPy's stream", () => {
  // From numpy.random.RandomState(seed).random_sample(1000)[[0, 999]]
  const expected = [
    [0, [0.5488135039273248, 0.6771411441114241]],
    [7919, [0.2559442691747513, 0.8935949516640819]],
    [4294967295, [0.0976320289940138, 0.556626859384112]],
  ];
  for (const [seed, ends] of expected) {
    const generator = new MersenneTwister(seed);
    const values = Array.from({ length: 1000 }, () => generator.uniform());
    assert.deepEqual([values[0], values[999]], ends);
  }
});

const varint = (value) => (value < 128 ? [value] : [128 + (value % 128), ...varint(Math.floor(value / 128))]);
const integer = (field, value) => [...varint(field * 8), ...varint(value)];
const message = (field, ...parts) => [...varint(field * 8 + 2), ...varint(parts.flat().length), ...parts.flat()];
const text = (field, value) => message(field, [...new TextEncoder().encode(value)]);
const modelWith = (...parts) => Uint8Array.from(message(7, ...parts));

test("a type is found in an input, a constant or a cast, also within a loop", () => {
  const { float64 } = ONNX_TYPES;
  const places = [
    message(11, message(2, message(1, integer(1, float64)))),
    message(5, integer(2, float64)),
    message(1, text(4, "Cast"), message(5, text(1, "to"), integer(3, float64))),
  ];
  for (const place of places) {
    assert.deepEqual([...readGraphFile(modelWith(place)).types], [float64]);
    assert.deepEqual([...readGraphFile(modelWith(message(1, message(5, message(6, place))))).types], [float64]);
  }
  const axis = message(1, text(4, "Concat"), message(5, text(1, "axis"), integer(3, float64)));
  assert.equal(readGraphFile(modelWith(axis)).types.size, 0);
});

test("any bytes are read as a graph, or refused with a GraphError", () => {
  const contents = fc.uint8Array({ maxLength: 60 });
  const files = fc.oneof(
    contents,
    contents.map((bytes) => modelWith(message(1, [...bytes]))),
  );
  const isHandled = (bytes) => {
    try {
      return readGraphFile(bytes).bytes === bytes;
    } catch (error) {
      return error instanceof GraphError;
    }
  };
  fc.assert(fc.property(files, isHandled), SEEDED);
});

test("a failed check gives its own message, or that of every check if the node is not named", () => {
  const names = ["check 3: a got -1; correct those rows", "check 8: b got 9; correct those rows", "copy0"];
  const { checks } = readGraphFile(modelWith(...names.map((name) => message(1, text(3, name)))));
  const failure = "The input tensor cannot be reshaped to the requested shape. Input shape:{1}, requested shape:{3}";
  const unnamed = explained(new Error(failure), checks);
  assert.ok(unnamed instanceof CheckError);
  assert.equal(unnamed.message, "a got -1, or b got 9; correct those rows");
  const withName = explained(new Error(`Reshape node. Name:'${names[1]}' Status Message: ${failure}`), checks);
  assert.equal(withName.message, "b got 9; correct those rows");
  assert.ok(explained(new Error(failure)) instanceof GraphError);
});

test("other errors are told apart, and their detail does not quote the data", () => {
  for (const cause of ["std::bad_alloc", "Array buffer allocation failed", "Failed to allocate memory"]) {
    assert.ok(explained(new RangeError(cause)) instanceof OutOfMemoryError);
  }
  assert.equal(explained(new WebAssembly.RuntimeError("unreachable")).detail, "ONNX Runtime crashed");
  const error = explained(new Error("indices element out of data bounds, idx=12345"));
  assert.match(error.message, /12345/);
  assert.doesNotMatch(error.detail, /12345/);
});

test("an adapter that runs on the CPU is recognised", () => {
  assert.ok(isSoftware({ info: { isFallbackAdapter: true } }));
  assert.ok(isSoftware({ isFallbackAdapter: true }));
  assert.ok(isSoftware({ info: { architecture: "swiftshader" } }));
  assert.ok(isSoftware({ info: { description: "llvmpipe (LLVM 15.0.6, 256 bits)" } }));
  assert.ok(!isSoftware({ info: { isFallbackAdapter: false, architecture: "adreno-7xx" } }));
});

test("the default is half of the cores, from 1 to 4, where threads can run", (context) => {
  const pretend = (values) => {
    for (const [name, value] of Object.entries(values))
      Object.defineProperty(globalThis, name, { value, configurable: true });
  };
  context.after(() => pretend({ crossOriginIsolated: false }));
  const count = (hardwareConcurrency, asked, url = "https://site.example/vendor/") => {
    pretend({ navigator: { hardwareConcurrency } });
    return threadCount(asked, url);
  };
  assert.equal(count(8, 2), 1);
  pretend({ crossOriginIsolated: true, location: { origin: "https://site.example" } });
  assert.deepEqual(
    [undefined, 1, 2, 6, 8, 64].map((cores) => count(cores)),
    [1, 1, 1, 3, 4, 4],
  );
  assert.deepEqual(
    [6, 100, -1].map((asked) => count(8, asked)),
    [6, 8, 1],
  );
  assert.equal(count(8, 2, "https://files.example/"), 1);
});

test("the known answer allows rounding, but no wrong loss, direction or NaN", () => {
  const manifest = { parameters: [{ name: "weight" }], buffers: [] };
  const errorOf = (losses, sketch, tolerance) =>
    findError(manifest, { losses, sketches: [sketch] }, { losses: [2], sketches: [[10, 1, 1, -1, 0.5]], tolerance });
  assert.equal(errorOf([2.001], [10, 1.01, 1.04, -1, 0.5]), null);
  assert.equal(errorOf([2.01], [10, 1, 1, -1, 0.5]), "the loss");
  assert.equal(errorOf([2], [10, 1, 1.06, -1, 0.5]), "the update of weight");
  assert.equal(errorOf([2], [10, 1, 1, Number.NaN, 0.5]), "the update of weight");
  assert.equal(errorOf([2.05], [10, 1.1, 1.2, -1, 0.5], 0.2), null);
  assert.equal(errorOf([2], [10, 1.3, 1, -1, 0.5], 0.2), "the update of weight");
  assert.equal(errorOf([2], [10, 1, -1, 1, 0.5], 0.2), "the direction of the update");
});

test("the integer check finds a kernel whose sums of two products saturate at 16 bits", async () => {
  const kernel = (limit) => ({
    async run({ d0, d1 }) {
      const [[rows, inner], [, columns]] = [d0.shape, d1.shape];
      const data = Int32Array.from({ length: rows * columns }, (_, at) => {
        const weight = (k) => d1.data[k * columns + (at % columns)] ?? 0;
        const product = (k) => (k < inner ? d0.data[Math.floor(at / columns) * inner + k] * weight(k) : 0);
        let sum = 0;
        for (let k = 0; k < inner; k += 2) {
          sum += Math.max(Math.min(product(k) + product(k + 1), limit), -limit) - 128 * (weight(k) + weight(k + 1));
        }
        return sum;
      });
      return { output: { data } };
    },
  });
  assert.equal(await findIntegerFault(kernel(Number.POSITIVE_INFINITY)), null);
  assert.equal(await findIntegerFault(kernel(2 ** 15 - 1)), "multiplies 8-bit integers wrongly");
  assert.equal(
    await findIntegerFault({ run: () => Promise.reject(new GraphError("")) }),
    "cannot multiply 8-bit integers",
  );
});

test("tensors are cut from bytes at any offset", () => {
  const tensors = [
    { dtype: "uint8", shape: [3] },
    { dtype: "float32", shape: [] },
  ];
  const bytes = Uint8Array.of(1, 2, 3, ...new Uint8Array(Float32Array.of(1.5).buffer));
  assert.deepEqual(
    splitTensors(tensors, bytes).map(({ data }) => [...data]),
    [[1, 2, 3], [1.5]],
  );
  assert.throws(() => splitTensors(tensors, bytes.subarray(1)), /shorter than its tensors/);
});

test("anything but a manifest is refused with one kind of message", () => {
  assert.throws(() => parseManifest('{"format": 3}'), /format 3 is newer than 2; upgrade/);
  const isRefused = (content) => assert.throws(() => parseManifest(content), /the model's manifest is invalid/);
  fc.assert(fc.property(fc.oneof(fc.json(), fc.string()), isRefused), SEEDED);
});
