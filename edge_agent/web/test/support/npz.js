/** Writes `.npz` files for tests, with Node's own zlib. */

import { crc32, deflateRawSync } from "node:zlib";

/** Return little-endian fields, each given as [size in bytes, value]. */
function fields(...pairs) {
  return Buffer.concat(pairs.map(([size, value]) => Buffer.from(BigUint64Array.of(BigInt(value)).buffer, 0, size)));
}

/** Return an `.npy` file whose header has this `dict`, or one made from the other properties. */
export function npyOf({ descr, shape, bytes, isFortran = false, dict }) {
  const order = isFortran ? "True" : "False";
  const lengths = shape?.map((length) => `${length},`).join(" ");
  const text = `${dict ?? `{'descr': '${descr}', 'fortran_order': ${order}, 'shape': (${lengths}), }`}\n`;
  return Buffer.concat([Buffer.from("\x93NUMPY\x01\0", "latin1"), fields([2, text.length]), Buffer.from(text), bytes]);
}

/** Return a ZIP archive of `files`. With `statedBytes`, it claims that each has this size. */
export function zipOf(files, { isCompressed = false, isZip64 = false, statedBytes } = {}) {
  const [members, entries] = [[], []];
  let offset = 0;
  for (const [text, content] of Object.entries(files)) {
    const [name, packed] = [Buffer.from(text), isCompressed ? deflateRawSync(content) : content];
    const wide = [statedBytes ?? content.length, packed.length, offset];
    const [size, packedSize, place] = isZip64 ? wide.map(() => 0xffffffff) : wide;
    const extra = isZip64 ? fields([2, 1], [2, 24], ...wide.map((value) => [8, value])) : Buffer.of();
    const kind = fields([2, 45], [2, 0], [2, isCompressed ? 8 : 0], [4, 0], [4, crc32(content)]);
    const common = [kind, fields([4, packedSize], [4, size], [2, name.length], [2, extra.length])];
    members.push(Buffer.concat([fields([4, 0x04034b50]), ...common, name, extra, packed]));
    const rest = [Buffer.alloc(10), fields([4, place]), name, extra];
    entries.push(Buffer.concat([fields([4, 0x02014b50], [2, 45]), ...common, ...rest]));
    offset += members.at(-1).length;
  }
  const [directory, count] = [Buffer.concat(entries), [2, entries.length]];
  const end = fields([4, 0x06054b50], [4, 0], count, count, [4, directory.length], [4, offset], [2, 0]);
  return Buffer.concat([...members, directory, end]);
}
