import assert from "node:assert/strict";
import { test } from "node:test";
import { Upload } from "../src/device/transfers.js";
import { CHUNK_BYTES } from "../src/protocol/messages.js";

test("the chunks that a lost connection had asked for are not sent, and so not counted", async () => {
  const ref = { sha256: "ab".repeat(32), size_bytes: 5 * CHUNK_BYTES };
  const sent = [];
  const failsAtSecond = async ({ body }) => sent.push(body.index) !== 2;
  const upload = new Upload(ref, new Uint8Array(ref.size_bytes), failsAtSecond, new AbortController().signal);
  await upload.serve({ sha256: ref.sha256, chunks: [0, 1, 2, 3, 4] });
  assert.deepEqual([sent, upload.progress], [[0, 1], 0.4]);
  await upload.serve({ sha256: ref.sha256, chunks: [1, 2, 3, 4, 5] });
  assert.deepEqual([sent.slice(2), upload.progress], [[1, 2, 3, 4], 1]);
});
