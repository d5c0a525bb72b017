import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import * as data from "../src/data/index.js";
import { range } from "../src/data/numbers.js";
import { filledColumn, filledLabels } from "../src/manifest.js";
import { lengthsOf } from "../src/prediction/predict.js";
import { npyOf, zipOf } from "./support/npz.js";

const SEEDED = { seed: 19, numRuns: 60 };
const MANIFEST = {
  inputs: [filledColumn({ name: "x", dtype: "float32", shape: [1] })],
  target: filledColumn({ name: "y", dtype: "int64", shape: [] }),
  labels: filledLabels({ classes: 2, axis: 1, ignored: -100 }),
  class_names: [],
  min_batch: 1,
  min_length: 1,
  images: null,
  text: null,
};

const vector = (values) => ({ dtype: "int32", shape: [values.length], data: Int32Array.from(values) });
/** Return a dataset with these labels. Each row's input is its number. */
const load = (labels) =>
  new data.DataLoader().load({ arrays: { x: vector(range(0, labels.length)), y: vector(labels) } }, MANIFEST);
const numbersIn = (rows) => [...rows.take(range(0, rows.size))[0].data];

test("the holdout splits the rows, and each stays on its side when more are appended", () =>
  fc.assert(
    fc.asyncProperty(fc.integer({ min: 30, max: 200 }), fc.integer({ min: 10, max: 90 }), async (size, percent) => {
      const split = async (count) => data.holdOut(await load(Array(count).fill(0)), percent / 100, 1).map(numbersIn);
      const [[training, held], [, heldLater]] = [await split(size), await split(size + 17)];
      const sorted = [...training, ...held].sort((first, second) => first - second);
      assert.deepEqual(sorted, range(0, size));
      assert.ok(Math.abs(held.length - (size * percent) / 100) < 3);
      assert.deepEqual(
        held,
        heldLater.filter((row) => row < size),
      );
    }),
    SEEDED,
  ));

test("nothing is held out if too few rows would be left to train on", async () => {
  const rows = await load([0, 0, 0, 0]);
  assert.equal(data.holdOut(rows, 0.5, 2)[1].size, 2);
  assert.deepEqual(data.holdOut(rows, 0.5, 3), [rows, null]);
});

test("the floor counts each labelled row once, however often it is taken", () => {
  const labels = fc.array(fc.constantFrom(0, 1, -100), { minLength: 10, maxLength: 10 });
  const batches = fc.array(fc.array(fc.nat(9), { minLength: 1, maxLength: 4 }));
  return fc.assert(
    fc.asyncProperty(labels, batches, fc.integer({ min: 1, max: 6 }), async (labels, batches, minRows) => {
      const [whole, counted] = [await load(labels), new data.CountedRows(MANIFEST, minRows)];
      for (const rows of batches) counted.count(rows, whole.targets(rows));
      assert.equal(counted.meetsFloor, new Set(batches.flat().filter((row) => labels[row] >= 0)).size >= minRows);
    }),
    SEEDED,
  );
});

test("a session below the floor is declined with its cause, but not the number of rows", async () => {
  const [short, enough] = [await load([0, 1, 1, 0, 1, -100, -100, -100]), await load(Array(9).fill(1))];
  const local = { batch_size: 2, steps: 3, holdout: 0.5 };
  const check = (whole, training, batched) => () => data.checkData(whole, training, MANIFEST, local, 8, batched);
  assert.throws(check(short, short, 99), { name: "TooLittleDataError", detail: /^\D* 8 distinct rows\D*$/ });
  assert.throws(check(enough, data.holdOut(enough, 0.5, 1)[0], 99), { detail: /local.holdout = 0.5 leaves/ });
  assert.throws(check(enough, enough, 7), { detail: /local.batch_size = 2 and local.steps = 3/ });
  assert.throws(() => data.checkSteps(local, 1, 8), data.DeclinedError);
  assert.doesNotThrow(check(enough, enough, 8));
  assert.doesNotThrow(() => data.checkSteps(local, 3, 8));
});

test("a dataset is reused until its values or the model's demands change", async () => {
  const file = (...labels) => {
    const npy = npyOf({ descr: "|u1", shape: [labels.length], bytes: Buffer.from(labels) });
    return { npz: new Blob([zipOf({ "x.npy": npy, "y.npy": npy })]) };
  };
  const arrays = (...labels) => ({ arrays: { x: vector(labels), y: vector(labels) } });
  for (const examples of [file, arrays]) {
    const loader = new data.DataLoader();
    const first = await loader.load(examples(0, 1), MANIFEST);
    assert.equal(await loader.load(examples(0, 1), MANIFEST), first);
    const second = await loader.load(examples(1, 1), MANIFEST);
    assert.deepEqual(numbersIn(second), [1, 1]);
    assert.notEqual(second.fingerprint, first.fingerprint);
    const [keys, laterKeys] = [await first.keys([0, 1]), await second.keys([0, 1])];
    assert.deepEqual(
      laterKeys.map((key) => keys.indexOf(key)),
      [1, 1],
    );
    const oneClass = { ...MANIFEST, labels: filledLabels({ classes: 1 }) };
    await assert.rejects(loader.load(examples(1, 1), oneClass), /the label 1, but the model has 1 classes/);
  }
});

test("examples of another form are refused with the forms that work", async () => {
  const y = vector([0, 1]);
  const wrong = [null, [], {}, { npz: "a.npz" }, { photos: ["a.jpg"] }, { arrays: {} }, { arrays: { x: null, y } }];
  wrong.push(...[{ data: [0, 1] }, { shape: [3] }, { shape: 2 }].map((x) => ({ arrays: { x: { ...y, ...x }, y } })));
  for (const examples of [...wrong, { arrays: { x: y, y }, npz: new Blob([]) }]) {
    await assert.rejects(new data.DataLoader().load(examples, MANIFEST), {
      name: "DataError",
      message: /Give \{arrays/,
    });
  }
});

test("flips and crops are drawn within their bounds, and only for a target that they leave true", () => {
  const draws = fc.infiniteStream(fc.double({ min: 0, max: 1, maxExcluded: true, noNaN: true }));
  fc.assert(
    fc.property(draws, (stream) => {
      for (const [top, left, side] of data.drawWindows(3, { crop: 0.36 }, () => stream.next().value)) {
        assert.ok(side >= 0.8 - 1e-9 && Math.min(top, left) >= 0 && Math.max(top, left) + side <= 1 + 1e-9);
      }
    }),
    SEEDED,
  );
  assert.deepEqual(
    [true, false].map((flip) => data.drawFlips(1, { flip }, () => 0.4)),
    [[true], [false]],
  );
  const pictures = { ...MANIFEST, images: {} };
  const masks = { ...pictures, target: { ...MANIFEST.target, shape: [8, 8] } };
  assert.doesNotThrow(() => data.checkAugmentation(pictures, { flip: true }));
  assert.throws(() => data.checkAugmentation(MANIFEST, { flip: true }), { detail: /^local.flip needs a model/ });
  assert.throws(() => data.checkAugmentation(masks, { crop: 0.1 }), { detail: /^local.crop would move the picture/ });
});

test("in a model of fixed length, a mask or the padding token shows where a row ends", () => {
  const [ids, mask] = [
    [5, 1, 7, 1],
    [1, 1, 0, 0],
  ].map((values) => ({ ...vector(values), shape: [1, 4] }));
  const inputs = ["input_ids", "attention_mask"].map((name) => filledColumn({ name, dtype: "int32", shape: [4] }));
  const text = { roles: ["ids"], pad_id: 1 };
  assert.deepEqual(lengthsOf({ ...MANIFEST, inputs }, [ids, mask]), [2]);
  assert.deepEqual(lengthsOf({ ...MANIFEST, inputs: [inputs[0]], text }, [ids]), [3]);
  assert.equal(lengthsOf({ ...MANIFEST, inputs: [inputs[0]] }, [ids]), null);
});
