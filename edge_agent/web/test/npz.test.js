import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { DataError } from "../src/data/errors.js";
import { checkNpz } from "../src/data/npz/check.js";
import { openNpz } from "../src/data/npz/reading.js";
import { factsOf } from "../src/data/photos/formats.js";
import { separateTurn } from "../src/data/photos/orientation.js";
import { npyOf, zipOf } from "./support/npz.js";

const SEEDED = { seed: 19, numRuns: 150 };
const SETTERS = { u1: "setUint8", i2: "setInt16", u4: "setUint32", i8: "setBigInt64", f4: "setFloat32" };

const arrays = fc.record({
  code: fc.constantFrom(...Object.keys(SETTERS)),
  order: fc.constantFrom("<", ">"),
  shape: fc.array(fc.nat(4), { maxLength: 4 }),
  isFortran: fc.boolean(),
});
const packings = fc.record({ isCompressed: fc.boolean(), isZip64: fc.boolean() });

/** Return a file with the array "x", in which each value is its own place in row order, and those values. */
function fileOf({ code, order, shape, isFortran }, packing) {
  const [count, size] = [shape.reduce((product, length) => product * length, 1), Number(code[1])];
  const view = new DataView(new ArrayBuffer(count * size));
  const values = Array.from({ length: count }, (_, value) => value);
  for (const value of values) {
    let [rest, fortranPlace] = [value, 0];
    for (const length of shape.toReversed()) {
      [rest, fortranPlace] = [Math.floor(rest / length), fortranPlace * length + (rest % length)];
    }
    view[SETTERS[code]](
      (isFortran ? fortranPlace : value) * size,
      code === "i8" ? BigInt(value) : value,
      order === "<",
    );
  }
  const npy = npyOf({ descr: order + code, shape, isFortran, bytes: Buffer.from(view.buffer) });
  return { bytes: zipOf({ "x.npy": npy }, packing), values };
}

/** Return the shape and values of "x", or null if the file is refused or has lost that name. */
async function readX(bytes) {
  try {
    const x = (await openNpz(new Blob([bytes]))).arrays.get("x");
    return x && !x.objection ? { shape: x.shape, values: Array.from(await x.read(), Number) } : null;
  } catch (error) {
    if (error instanceof DataError) return null;
    throw error;
  }
}

test("an array comes back in row order, however it is stored", () =>
  fc.assert(
    fc.asyncProperty(arrays, packings, async (array, packing) => {
      const { bytes, values } = fileOf(array, packing);
      assert.deepEqual(await readX(bytes), { shape: array.shape, values });
    }),
    SEEDED,
  ));

test("a changed byte is refused or changes no value", () =>
  fc.assert(
    fc.asyncProperty(arrays, packings, fc.nat(), fc.integer({ min: 1, max: 255 }), async (array, packing, at, bits) => {
      const { bytes, values } = fileOf(array, packing);
      bytes[at % bytes.length] ^= bits;
      const found = await readX(bytes);
      if (found) assert.deepEqual(found, { shape: array.shape, values });
    }),
    { ...SEEDED, numRuns: 400 },
  ));

test("a file that lacks its end or a piece is refused", () =>
  fc.assert(
    fc.asyncProperty(arrays, packings, fc.nat(), fc.integer({ min: 1, max: 300 }), async (array, packing, at, lost) => {
      const { bytes } = fileOf(array, packing);
      const start = at % (bytes.length - 22);
      assert.equal(await readX(Buffer.concat([bytes.subarray(0, start), bytes.subarray(start + lost)])), null);
    }),
    SEEDED,
  ));

test("any header is refused, or describes just the bytes that follow", () => {
  const words = (...options) => fc.constantFrom(...options);
  const types = words("'<u2'", '"<u2"', "'|O'", "'<u3'", "'constructor'", "[('a', '<u2')]", "2", "");
  const shapes = words("(2, 3)", "(6L,)", "(-6,)", "(6.0,)", "()", "(2 3)", `(${"9".repeat(400)}, 0)`, "[6]", "(");
  return fc.assert(
    fc.asyncProperty(types, words("True", "False", "0"), shapes, async (type, order, shape) => {
      const dict = `{"shape":${shape} ,'descr' : ${type}, 'fortran_order':${order}}`;
      const found = await readX(zipOf({ "x.npy": npyOf({ dict, bytes: Buffer.alloc(12) }) }));
      const isSound = /^.<u2.$/.test(type) && order !== "0" && ["(2, 3)", "(6L,)"].includes(shape);
      assert.equal(found?.values.length, isSound ? 6 : undefined);
    }),
    { ...SEEDED, numRuns: 400 },
  );
});

test("an array of many blocks is read whole, and damage far into it is found", async () => {
  const values = Uint32Array.from({ length: 100_000 }, (_, at) => Math.imul(at, 2654435761));
  const npy = npyOf({ descr: "<u4", shape: [values.length], bytes: Buffer.from(values.buffer) });
  for (const isCompressed of [false, true]) {
    const bytes = zipOf({ "x.npy": npy }, { isCompressed });
    assert.deepEqual(Uint32Array.from((await readX(bytes)).values), values);
    bytes[bytes.length - 200] ^= 1;
    assert.equal(await readX(bytes), null);
  }
});

test("data past the limit is refused from its header", async () => {
  const large = npyOf({ descr: "<f4", shape: [2 ** 31], bytes: Buffer.alloc(20_000) });
  const statedBytes = large.length - 20_000 + 2 ** 33;
  const file = new Blob([zipOf({ "x.npy": large }, { isCompressed: true, isZip64: true, statedBytes })]);
  const column = { name: "x", dtype: "float32", shape: [] };
  await assert.rejects(checkNpz(file, [column]), /needs 8192 MiB of memory, and a browser may use 512 MiB/);
});

test("an array that inflates past its stated size is refused", async () => {
  const npy = npyOf({ descr: "|u1", shape: [20_000], bytes: Buffer.alloc(2 ** 22) });
  const statedBytes = npy.length - 2 ** 22 + 20_000;
  assert.equal(await readX(zipOf({ "x.npy": npy }, { isCompressed: true, statedBytes })), null);
});

test("any bytes after a picture's signature give facts, and leave the file unchanged", () => {
  const starts = ["\xff\xd8", "\x89PNG\r\n\x1a\n\0\0\0\x20eXIfMM\0*\0\0\0\x08", "RIFF\0\0\0\0WEBPEXIF", "BM", "GIF89a"];
  fc.assert(
    fc.property(fc.constantFrom(...starts), fc.uint8Array({ maxLength: 80, size: "max" }), (start, rest) => {
      const bytes = Uint8Array.from([...Buffer.from(start, "latin1"), ...rest]);
      const [{ format, pixels }, before] = [factsOf(bytes), bytes.slice()];
      assert.ok(pixels >= 0);
      assert.equal(separateTurn(bytes, format).content.length, bytes.length);
      assert.deepEqual(bytes, before);
    }),
    { ...SEEDED, numRuns: 1000 },
  );
});
