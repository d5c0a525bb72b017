import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { chunkBytes, chunkCount } from "../src/protocol/blobs.js";
import { CHUNK_BYTES } from "../src/protocol/messages.js";
import { Receiver } from "../src/protocol/receiver.js";

const fileOf = (sha256, size_bytes) => {
  const ref = { sha256, size_bytes };
  return { ref, lacking: Array.from({ length: chunkCount(ref) }, (_, index) => index) };
};
const chunkOf = (ref, index) => ({ sha256: ref.sha256, index, data: { length: chunkBytes(ref, index) } });
const idOf = ({ sha256, index }) => `${sha256}/${index}`;

/** Play a download over a link that takes `chunk_s` a chunk, and treats the first ones as `fates` say. */
function play(files, chunk_s, fates = []) {
  const receiver = new Receiver(files);
  const [queue, accepted, left] = [[], [], [...fates]];
  let [now_s, sent, longestQueue] = [0, 0, 0];
  while (!receiver.isComplete) {
    assert.ok(now_s < 20_000, "the download does not end");
    for (const { sha256, chunks } of receiver.wants(now_s)) {
      assert.ok(chunks.length > 0 && chunks.length <= 32);
      const { ref } = files.find((file) => file.ref.sha256 === sha256);
      queue.push(...chunks.map((index) => chunkOf(ref, index)));
    }
    longestQueue = Math.max(longestQueue, queue.length);
    const chunk = queue.shift();
    now_s += chunk ? chunk_s : 0.5;
    if (!chunk) continue;
    sent += 1;
    const fate = left.shift();
    if (fate === "repeated" || fate === "late") queue.push(chunk);
    if (fate === "reconnected") {
      queue.length = 0;
      receiver.hurry();
    }
    const arrived = fate === "cut" ? { ...chunk, data: { length: chunk.data.length - 1 } } : chunk;
    if (!["lost", "late", "reconnected"].includes(fate) && receiver.accept(arrived, now_s)) accepted.push(arrived);
  }
  return { accepted, sent, longestQueue, now_s };
}

test("each lacking chunk is accepted once and whole, whatever is lost, repeated or late", () => {
  const sizes = fc.array(fc.nat(40 * CHUNK_BYTES), { maxLength: 4 });
  const fates = fc.array(fc.constantFrom("fine", "fine", "lost", "repeated", "late", "cut", "reconnected"), {
    maxLength: 100,
    size: "max",
  });
  const property = fc.property(sizes, fc.constantFrom(0.001, 0.3, 20), fates, fc.nat(4), (all, chunk_s, fate, kept) => {
    const files = all.map((size_bytes, number) => fileOf(`f${number}`, size_bytes));
    for (const file of files) file.lacking = file.lacking.filter((index) => index % 3 !== kept);
    const expected = files.flatMap(({ ref, lacking }) => lacking.map((index) => chunkOf(ref, index)));
    const sorted = (chunks) => chunks.toSorted((one, other) => idOf(one).localeCompare(idOf(other)));
    assert.deepEqual(sorted(play(files, chunk_s, fate).accepted), sorted(expected));
  });
  fc.assert(property, { seed: 1, numRuns: 300 });
});

test("the window grows to 32 chunks on a fast link and stays at 2 on a slow one, and neither repeats a chunk", () => {
  const [fast, slow] = [0.001, 20].map((chunk_s) => play([fileOf("a", 200 * CHUNK_BYTES)], chunk_s));
  assert.deepEqual([fast.longestQueue, slow.longestQueue, fast.sent, slow.sent], [32, 2, 200, 200]);
});

test("a lost chunk is asked for again as soon as a later one comes", () => {
  const { sent, now_s } = play([fileOf("a", 50 * CHUNK_BYTES)], 0.001, ["fine", "fine", "lost"]);
  assert.equal(sent, 51);
  assert.ok(now_s < 0.1);
});

test("in silence only the last chunk is asked for again, with the wait doubling up to 30 s", () => {
  const receiver = new Receiver([fileOf("a", 9 * CHUNK_BYTES)]);
  const asked = Array.from({ length: 90 }, (_, now_s) => receiver.wants(now_s).map((want) => [now_s, want.chunks]));
  assert.deepEqual(asked.flat(), [[0, [0, 1]], ...[4, 12, 28, 58, 88].map((now_s) => [now_s, [1]])]);
});
