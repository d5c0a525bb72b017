import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import fc from "fast-check";
import { fromFloat16, toFloat16 } from "../src/float16.js";
import { decode, encode, encodedBytes, encodeWithFeedback } from "../src/training/compression.js";
import { clip } from "../src/training/privacy.js";
import { normOf, pack } from "../src/training/tensors.js";

const VECTORS = JSON.parse(readFileSync(new URL("../../../tests/vectors/compression.json", import.meta.url), "utf8"));
const hex = (bytes) => Buffer.from(bytes).toString("hex");
const arrayOf = (data) => ({ dtype: "float32", shape: [data.length], data });

for (const vector of VECTORS) {
  const { layout } = vector;
  const arrays = () => [...decode(layout, "none", Uint8Array.from(Buffer.from(vector.plain, "hex")))];

  test(`compression gives the vector's bytes: ${vector.name}`, () => {
    assert.equal(hex(encode(layout, "none", arrays())), vector.plain);
    for (const encoding of ["fp16", "int8"]) {
      const bytes = encode(layout, encoding, arrays());
      assert.equal(hex(bytes), vector[encoding].bytes);
      assert.equal(bytes.length, encodedBytes(layout, encoding));
      const unaligned = Uint8Array.of(0, ...bytes).subarray(1);
      assert.equal(hex(pack([...decode(layout, encoding, unaligned)])), vector[encoding].decoded);
      assert.throws(() => [...decode(layout, encoding, bytes.subarray(1))], RangeError);
    }
  });

  test(`error feedback gives the vector's bytes: ${vector.name}`, () => {
    let residual = null;
    for (const expected of vector.feedback) {
      const changes = arrays();
      assert.equal(hex(encodeWithFeedback(layout, "int8", changes, residual)), expected.bytes);
      assert.equal(hex(pack(changes)), expected.residual);
      residual = changes;
    }
  });
}

test("every float16 survives a round trip, and halfway to the next rounds to the even one", () => {
  for (let bits = 0; bits < 0x7c00; bits++) {
    const value = fromFloat16(bits);
    const next = bits === 0x7bff ? 65536 : fromFloat16(bits + 1);
    assert.ok(value < next);
    assert.equal(toFloat16(value), bits);
    assert.equal(toFloat16(-value), bits | 0x8000);
    assert.equal(toFloat16((value + next) / 2), bits + (bits % 2));
    assert.equal(toFloat16(0.51 * value + 0.49 * next), bits);
    assert.equal(toFloat16(0.49 * value + 0.51 * next), bits + 1);
  }
  for (const value of [Number.NaN, Number.NEGATIVE_INFINITY]) assert.equal(fromFloat16(toFloat16(value)), value);
});

test("a block of zeros stays zeros", () => {
  const arrays = [arrayOf(new Float32Array(300))];
  const layout = { parameters: arrays, buffers: [] };
  for (const encoding of ["fp16", "int8"]) {
    assert.deepEqual([...decode(layout, encoding, encode(layout, encoding, arrays))], arrays);
  }
});

test("clipping never leaves more than the norm, whatever the values, and leaves a small update alone", () => {
  const tensors = fc.array(fc.float32Array({ maxLength: 40, size: "max" }), { minLength: 1, maxLength: 3 });
  const property = fc.property(tensors, fc.integer({ min: -9, max: 9 }), (values, exponent) => {
    const [changes, clipNorm] = [values.map((data) => arrayOf(data.slice())), 10 ** exponent];
    const before = normOf(changes);
    clip(changes, clipNorm);
    assert.ok(normOf(changes) <= clipNorm);
    if (!Number.isFinite(before)) assert.equal(normOf(changes), 0);
    else if (before > clipNorm) assert.ok(normOf(changes) > 0.9999 * clipNorm);
    else if (before < 0.9999 * clipNorm) assert.deepEqual(changes, values.map(arrayOf));
  });
  fc.assert(property, { seed: 0, numRuns: 1000 });
});
