import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { confidence, energy, mass, size } from "../page/format.js";
import { hasSameTerms, photoClasses, photosNeeded } from "../page/task.js";
import { classesToList } from "../page/views/photos.js";
import { classNumbers } from "../src/data/classes.js";
import { holdOut } from "../src/data/subset.js";
import { DEFAULT_MIN_ROWS } from "../src/index.js";

const SEEDED = { seed: 19, numRuns: 200 };
const FACTORS = { mWh: 3.6, Wh: 3600, mg: 1e-3, g: 1, kB: 1e3, MB: 1e6, GB: 1e9 };

test("an amount is shown within 5%, and in a unit that keeps it short", () => {
  const property = fc.property(fc.double({ min: 0, max: 5.9, noNaN: true }), (exponent) => {
    for (const [format, smallest] of [
      [energy, 3.6],
      [mass, 1e-3],
      [size, 1e3],
    ]) {
      const value = smallest * 10 ** exponent;
      const [number, unit] = format(value).split("\u00a0");
      assert.ok(Math.abs((Number(number) * FACTORS[unit]) / value - 1) <= 0.05, format(value));
    }
  });
  fc.assert(property, SEEDED);
  assert.deepEqual([0.994, 1].map(confidence), ["99% sure", "over 99% sure"]);
});

test("each class has a title of its own, and a label that the library reads as that class", () => {
  const word = fc.constantFrom("cat", "Cat", " cat", "crane", "dog", "owl", "");
  const property = fc.property(fc.array(word, { minLength: 2 }), (class_names) => {
    const classes = photoClasses({ takes_photos: true, class_names });
    const numbers = classNumbers([...classes.values()], { class_names, labels: null, target: { shape: [] } });
    assert.deepEqual(numbers, [...class_names.keys()]);
  });
  fc.assert(property, SEEDED);
  const unnamed = photoClasses({ takes_photos: true, class_names: null, labels: { classes: 2 } });
  assert.deepEqual(Object.fromEntries(unnamed), { "Class 0": 0, "Class 1": 1 });
});

test("the photos that the page asks for meet the row floor after any holdout", () => {
  const property = fc.property(fc.integer({ min: 0, max: 90 }), (percent) => {
    const rows = photosNeeded({ holdout: percent / 100 });
    const [training] = holdOut({ size: rows }, percent / 100, 1);
    assert.ok(training.size >= DEFAULT_MIN_ROWS, `${training.size} of ${rows} rows`);
  });
  fc.assert(property, SEEDED);
});

test("consent ends with the run, or when more is sent or less is protected", () => {
  const task = { run: "a", sends: ["changes"], privacy: "noise", download_bytes: 1 };
  assert.ok(hasSameTerms(task, { ...task, download_bytes: 2 }));
  for (const change of [{ run: "b" }, { sends: ["changes", "errors"] }, { privacy: null }]) {
    assert.ok(!hasSameTerms(task, { ...task, ...change }));
  }
});

test("among 1,000 classes, any is found by its name, and those with photos are listed without a search", () => {
  const titles = Array.from({ length: 1000 }, (_, number) => `Bird ${999 - number}`);
  const property = fc.property(fc.constantFrom(...titles), (title) => {
    assert.equal(classesToList(titles, ` ${title.toUpperCase()} `, new Set()).listed[0], title);
    const { listed } = classesToList(titles, "", new Set([title]));
    assert.deepEqual([listed.includes(title), listed.length], [true, 12]);
  });
  fc.assert(property, { ...SEEDED, numRuns: 30 });
});
