import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import fc from "fast-check";
import { batches, evenGroups, planned } from "../src/training/batches.js";
import { costAt } from "../src/training/memory.js";
import { drawNoise, wholeNoise } from "../src/training/noise.js";
import { PartTotal } from "../src/training/parts.js";
import { Random } from "../src/training/random.js";

const VECTORS = JSON.parse(readFileSync(new URL("../../../tests/vectors/random.json", import.meta.url), "utf8"));
const upTo = (max) => fc.integer({ min: 1, max });

for (const { seed, uniform, permutation, inputs, noise } of VECTORS) {
  test(`the seed ${seed} draws NumPy's numbers`, () => {
    const random = new Random(seed);
    assert.equal(random.uniform(), uniform);
    assert.deepEqual([...random.permutation(permutation.length)], permutation);
    const drawn = drawNoise(inputs, 4, 1, random).flatMap((values) => [...wholeNoise(values).data.slice(-3)]);
    for (const [at, expected] of noise.flat().entries()) assert.ok(Math.abs(drawn[at] - expected) < 1e-6);
  });
}

test("any slice of deferred noise is that slice of the whole", () => {
  const [values] = drawNoise([{ kind: "uniform", fixed: 70_001, per_example: 0, by_length: [] }], 1, 1, new Random(1));
  const whole = wholeNoise(values).data;
  const property = fc.property(fc.nat(69_990), fc.nat(11), (start, count) => {
    assert.deepEqual(values.slice(start, start + count), whole.slice(start, start + count));
  });
  fc.assert(property, { seed: 0 });
});

test("batches follow the task's rules, and are as many as planned", () => {
  const property = fc.property(
    upTo(50),
    upTo(20),
    upTo(4),
    upTo(5),
    fc.boolean(),
    (more, size, least, count, bySteps) => {
      const rows = least + more - 1;
      const recipe = { batch_size: size, steps: bySteps ? count : null, epochs: bySteps ? null : count };
      const all = [...batches(rows, recipe, least, new Random(0))];
      const full = Math.min(Math.max(size, least), rows);
      const used = all.flatMap((batch) => [...batch]);
      assert.deepEqual({ steps: all.length, batched: used.length }, planned(rows, recipe, least));
      assert.ok(all.every((batch) => batch.length >= (bySteps ? full : least) && batch.length <= full));
      assert.ok(all.every((batch) => new Set(batch).size === batch.length));
      if (bySteps) assert.equal(all.length, count);
      else assert.ok(new Set(used.slice(0, used.length / count)).size > rows - least);
    },
  );
  fc.assert(property, { seed: 0, numRuns: 500 });
});

test("even groups cover the rows in order, and differ by at most one row", () => {
  const property = fc.property(upTo(500), upTo(60), (size, most) => {
    const groups = evenGroups(size, most);
    const sizes = groups.map(({ start, end }) => end - start);
    assert.deepEqual([...groups.map(({ start }) => start), size], [0, ...groups.map(({ end }) => end)]);
    assert.ok(groups.length === Math.ceil(size / most) && sizes[0] <= most && sizes[0] - sizes.at(-1) <= 1);
  });
  fc.assert(property, { seed: 0 });
});

test("a cost is interpolated between the stated lengths, and held beyond them", () => {
  const cost = {
    fixed: 30,
    per_example: 900,
    by_length: [
      [2, 10, 100],
      [10, 30, 900],
    ],
  };
  const perExample = [1, 2, 3, 10, 11, null].map((length) => costAt(cost, length).per_example);
  assert.deepEqual(perExample, [100, 100, 200, 900, 900, 900]);
});

test("the parts of a loss are combined by their rules", () => {
  const batchValues = [
    { dtype: "int64", shape: [2, 1], data: BigInt64Array.of(1n, 5n) },
    { dtype: "int64", shape: [2, 1], data: BigInt64Array.of(3n, 2n) },
  ];
  const combined = (combine, axis = null) => {
    const total = new PartTotal({ combine, dtype: "int64", axis });
    for (const value of batchValues) total.add(value);
    const { shape, data } = total.asInput();
    return `${shape.join("x")}: ${data}`;
  };
  const results = [combined("sum"), combined("max"), combined("min"), combined("fixed"), combined("size")];
  assert.deepEqual(results, ["2x1: 4,7", "2x1: 3,5", "2x1: 1,2", "2x1: 1,5", "4x0: "]);
  assert.deepEqual([combined("rows", 0), combined("rows", 1)], ["4x1: 1,5,3,2", "2x2: 1,3,5,2"]);
});
