/** Holds the library to tests/vectors/messages.json. tests/wire/test_vectors.py reads the same file. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import fc from "fast-check";
import { decode, encode } from "../src/protocol/envelope.js";
import { asText, SchemaError, text } from "../src/protocol/schema.js";

const VECTORS = JSON.parse(readFileSync(new URL("../../../tests/vectors/messages.json", import.meta.url), "utf8"));
const SEEDED = { seed: 1, numRuns: 500 };

const bytesOf = (hex) => new Uint8Array(Buffer.from(hex, "hex"));

function payloadOf(vector) {
  if ("payload_hex" in vector) return bytesOf(vector.payload_hex);
  const body = { ...VECTORS.examples[vector.kind], ...vector.with };
  delete body[vector.without];
  return Buffer.from(JSON.stringify(body));
}

/** Return the parts of `found` that `expected` has too. */
function narrowed(found, expected) {
  if (expected?.constructor !== Object) return found;
  return Object.fromEntries(Object.entries(expected).map(([key, value]) => [key, narrowed(found[key], value)]));
}

for (const vector of VECTORS.valid) {
  test(`a valid ${vector.kind} is read: ${vector.case}`, () => {
    assert.deepEqual(narrowed(decode(vector.kind, payloadOf(vector)).body, vector.reads), vector.reads);
  });
}

for (const vector of VECTORS.invalid) {
  test(`an invalid ${vector.kind} is refused: ${vector.case}`, () => {
    assert.throws(() => decode(vector.kind, payloadOf(vector)), SchemaError);
  });
}

for (const vector of VECTORS.chunks) {
  test(`a chunk has its bytes: ${vector.case}`, () => {
    const body = { sha256: vector.sha256, index: vector.index, data: bytesOf(vector.data_hex) };
    assert.deepEqual(encode({ kind: "chunk", body }), payloadOf(vector));
    // MQTT.js hands over a view that may start anywhere in a larger buffer.
    const found = decode("chunk", Buffer.concat([Buffer.of(9), payloadOf(vector)]).subarray(1)).body;
    assert.deepEqual(found, body);
    assert.equal(found.data.buffer.byteLength, body.data.length);
  });
}

test("a payload may reach the limit but not pass it", () => {
  const payload = '{"run": "a"}'.padEnd(VECTORS.max_payload_bytes);
  assert.equal(decode("call", Buffer.from(payload)).body.run, "a");
  assert.throws(() => decode("call", Buffer.from(`${payload} `)), /longer/);
});

test("any value in any field gives a message that reads the same again, or a SchemaError", () => {
  const fields = VECTORS.valid.flatMap((vector) => Object.keys(vector.reads).map((key) => ({ vector, key })));
  const property = fc.property(fc.constantFrom(...fields), fc.jsonValue(), ({ vector, key }, value) => {
    let message;
    try {
      message = decode(vector.kind, payloadOf({ ...vector, with: { ...vector.with, [key]: value } }));
    } catch (error) {
      return assert.ok(error instanceof SchemaError, error);
    }
    assert.deepEqual(decode(vector.kind, encode(message)), message);
  });
  fc.assert(property, SEEDED);
});

test("any string becomes valid text", () => {
  const property = fc.property(fc.string({ unit: "binary", maxLength: 400, size: "max" }), (value) => {
    assert.equal(text(asText(value)), asText(value));
  });
  fc.assert(property, SEEDED);
  assert.equal(asText("a\u202e b\n\u00a0c"), "a bc");
});
