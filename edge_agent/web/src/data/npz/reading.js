/** Opens an `.npz` file, which is a ZIP archive of `.npy` arrays. Nothing in it is ever unpickled. */

import { readBytes, textOf } from "../bytes.js";
import { DataError } from "../errors.js";
import { MAGIC, MAX_HEADER_BYTES, memoryBytes, objectionTo, parseHeader, storedBytes, valuesOf } from "./npy.js";
import { FormatError, listMembers, readMember } from "./zip.js";

/** @import { SourceArray } from "../types.js" */
/** @import { Member } from "./zip.js" */

const MAX_ARRAYS = 1000;
const SUFFIX = ".npy";

/** Run `read`, and turn what a damaged file makes it throw into `DataError`.
 * @template T @param {() => Promise<T>} read */
async function explained(read) {
  try {
    return await read();
  } catch (error) {
    if (!(error instanceof FormatError || error instanceof RangeError)) throw error;
    const cause = error instanceof FormatError ? error.message : "it is damaged";
    throw new DataError(
      `This is not a sound .npz file: ${cause}. Copy it again, or save the data with numpy.savez(FILE, x=..., y=...).`,
    );
  }
}

/** Name the cause if the file is no archive at all. @param {Blob} file */
async function checkStart(file) {
  const start = textOf(await readBytes(file, 0, MAGIC.length));
  if (!start) throw new FormatError("it is empty");
  if (start === MAGIC) throw new FormatError("it is a single array, from numpy.save");
  if (!start.startsWith("PK")) throw new FormatError("it is another kind of file");
}

/** @param {Blob} file @param {Member} member */
async function readHeader(file, member) {
  const start = new Uint8Array(Math.min(member.sizeBytes, MAX_HEADER_BYTES));
  let filled = 0;
  for await (const block of readMember(file, member)) {
    start.set(block.subarray(0, start.length - filled), filled);
    filled += block.length;
    if (filled >= MAX_HEADER_BYTES) break;
  }
  return parseHeader(start);
}

/** Return a member's content from `offset` on, in a buffer of its own.
 * @param {Blob} file @param {Member} member @param {number} offset */
async function readFrom(file, member, offset) {
  const bytes = allocate(member.sizeBytes - offset);
  let place = -offset;
  for await (const block of readMember(file, member)) {
    bytes.set(block.subarray(Math.max(-place, 0)), Math.max(place, 0));
    place += block.length;
  }
  return bytes;
}

/** @param {number} sizeBytes */
function allocate(sizeBytes) {
  try {
    return new Uint8Array(sizeBytes);
  } catch {
    throw new DataError("This device has too little free memory for the data. Use fewer examples.");
  }
}

/** @param {Blob} file @param {Member} member @returns {Promise<SourceArray>} */
async function openArray(file, member) {
  const header = await readHeader(file, member);
  const objection = objectionTo(header);
  if (!objection && header.offset + storedBytes(header) !== member.sizeBytes) {
    throw new FormatError("an array does not have the size that it states");
  }
  return {
    shape: header.shape,
    objection,
    sizeBytes: objection ? 0 : memoryBytes(header),
    read: async () => valuesOf(await explained(() => readFrom(file, member, header.offset)), header),
  };
}

/**
 * Return the file's arrays by name, having read only their headers, or throw `DataError`.
 * `stamp` lists their sizes and checksums, which shows a change without reading the file again.
 * @param {Blob} file
 */
export function openNpz(file) {
  return explained(async () => {
    await checkStart(file);
    const members = (await listMembers(file)).filter((member) => member.name.endsWith(SUFFIX));
    if (!members.length) throw new FormatError("it holds no arrays");
    if (members.length > MAX_ARRAYS) throw new FormatError(`it holds more than ${MAX_ARRAYS} arrays`);
    /** @type {Map<string, SourceArray>} */
    const arrays = new Map();
    for (const member of members) arrays.set(member.name.slice(0, -SUFFIX.length), await openArray(file, member));
    return { arrays, stamp: async () => JSON.stringify(members) };
  });
}
