/**
 * Reads the members of a ZIP archive from a `Blob`, a block at a time. The browser's `DecompressionStream` inflates.
 *
 * The offsets are those of PKWARE's APPNOTE.TXT, section 4.3. A field that is full stands for a larger value in a ZIP64
 * record. Reading past the end of a record throws `RangeError`.
 */

import { BLOCK_BYTES, crc32, readBytes } from "../bytes.js";
import { DataError } from "../errors.js";

/** @typedef {{name: string, flags: number, method: number, crc: number, packedBytes: number, sizeBytes: number,
 *   offset: number}} Member */

const SIGNATURES = { member: 0x04034b50, entry: 0x02014b50, end: 0x06054b50, end64: 0x06064b50, locator: 0x07064b50 };
const [MEMBER_BYTES, ENTRY_BYTES, END_BYTES, END64_BYTES, LOCATOR_BYTES] = [30, 46, 22, 56, 20];
const [STORED, DEFLATED, ENCRYPTED_FLAG, ZIP64_TAG, FULL] = [0, 8, 1, 1, 0xffffffff];
const MAX_COMMENT_BYTES = 0xffff;
const MAX_DIRECTORY_BYTES = 2 ** 22;
/** A browser inflates at once all that it is given, and that may grow a thousandfold. */
const INFLATED_AT_ONCE_BYTES = 2 ** 14;

/** The file is not laid out as it should be. The message is a clause that says how. */
export class FormatError extends Error {}

/** @param {Blob} file @param {number} start @param {number} sizeBytes */
async function viewOf(file, start, sizeBytes) {
  return new DataView((await readBytes(file, start, start + sizeBytes)).buffer);
}

/** @param {DataView} view @param {number} at */
function uint64(view, at) {
  return Number(view.getBigUint64(at, true));
}

/** Return where the list of members is. The record that says so ends the file, but for a comment. @param {Blob} file */
async function findDirectory(file) {
  const tailBytes = Math.min(file.size, LOCATOR_BYTES + END_BYTES + MAX_COMMENT_BYTES);
  const tail = await viewOf(file, file.size - tailBytes, tailBytes);
  let end = tailBytes - END_BYTES;
  while (end >= 0 && tail.getUint32(end, true) !== SIGNATURES.end) end--;
  if (end < 0) throw new FormatError("it is cut short");
  const locator = end - LOCATOR_BYTES;
  if (locator < 0 || tail.getUint32(locator, true) !== SIGNATURES.locator) {
    return { sizeBytes: tail.getUint32(end + 12, true), offset: tail.getUint32(end + 16, true) };
  }
  const end64 = await viewOf(file, Math.min(uint64(tail, locator + 8), file.size), END64_BYTES);
  if (end64.getUint32(0, true) !== SIGNATURES.end64) throw new FormatError("its list of arrays is damaged");
  return { sizeBytes: uint64(end64, 40), offset: uint64(end64, 48) };
}

/** Replace the member's full fields by the values in its ZIP64 record. @param {Member} member @param {DataView} extra */
function widen(member, extra) {
  for (let record = 0; record + 4 <= extra.byteLength; record += 4 + extra.getUint16(record + 2, true)) {
    if (extra.getUint16(record, true) !== ZIP64_TAG) continue;
    const fields = /** @type {const} */ (["sizeBytes", "packedBytes", "offset"]).filter((key) => member[key] === FULL);
    for (const [at, key] of fields.entries()) member[key] = uint64(extra, record + 4 + 8 * at);
  }
}

/** Return the archive's members, without reading their content. @param {Blob} file */
export async function listMembers(file) {
  const { offset, sizeBytes } = await findDirectory(file);
  if (offset + sizeBytes > file.size) throw new FormatError("a part of it is missing");
  if (sizeBytes > MAX_DIRECTORY_BYTES) throw new FormatError("it holds too many files");
  const view = await viewOf(file, offset, sizeBytes);
  /** @type {Member[]} */
  const members = [];
  for (let at = 0; at < sizeBytes; ) {
    if (view.getUint32(at, true) !== SIGNATURES.entry) throw new FormatError("its list of arrays is damaged");
    const [nameBytes, extraBytes, commentBytes] = [28, 30, 32].map((field) => view.getUint16(at + field, true));
    const member = {
      name: new TextDecoder().decode(new DataView(view.buffer, at + ENTRY_BYTES, nameBytes)),
      flags: view.getUint16(at + 8, true),
      method: view.getUint16(at + 10, true),
      crc: view.getUint32(at + 16, true),
      packedBytes: view.getUint32(at + 20, true),
      sizeBytes: view.getUint32(at + 24, true),
      offset: view.getUint32(at + 42, true),
    };
    widen(member, new DataView(view.buffer, at + ENTRY_BYTES + nameBytes, extraBytes));
    members.push(member);
    at += ENTRY_BYTES + nameBytes + extraBytes + commentBytes;
  }
  return members;
}

/** Yield a member's bytes as they are in the archive. Blocks start small, for a caller who wants only a header.
 * @param {Blob} file @param {Member} member */
async function* packedBlocks(file, member) {
  const header = await viewOf(file, Math.min(member.offset, file.size), MEMBER_BYTES);
  if (header.getUint32(0, true) !== SIGNATURES.member) throw new FormatError("an array is not where it should be");
  const [nameBytes, extraBytes] = [26, 28].map((field) => header.getUint16(field, true));
  const nameStart = member.offset + MEMBER_BYTES;
  const name = new TextDecoder().decode(await readBytes(file, nameStart, nameStart + nameBytes));
  if (name !== member.name) throw new FormatError("the name of an array is damaged");
  let start = nameStart + nameBytes + extraBytes;
  const end = start + member.packedBytes;
  if (end > file.size) throw new FormatError("a part of it is missing");
  for (let sizeBytes = INFLATED_AT_ONCE_BYTES; start < end; sizeBytes = Math.min(4 * sizeBytes, BLOCK_BYTES)) {
    yield await readBytes(file, start, Math.min(start + sizeBytes, end));
    start += sizeBytes;
  }
}

/** @param {AsyncIterator<Uint8Array<ArrayBuffer>>} blocks */
async function* inflated(blocks) {
  if (typeof DecompressionStream === "undefined") {
    throw new DataError("This browser cannot read compressed files. Update it, or save the data with numpy.savez.");
  }
  const packed = new ReadableStream({
    async pull(controller) {
      const { done, value } = await blocks.next();
      if (done) return controller.close();
      for (let at = 0; at < value.length; at += INFLATED_AT_ONCE_BYTES) {
        controller.enqueue(value.subarray(at, at + INFLATED_AT_ONCE_BYTES));
      }
    },
  });
  const reader = packed.pipeThrough(new DecompressionStream("deflate-raw")).getReader();
  try {
    for (let next = await reader.read(); !next.done; next = await reader.read()) yield next.value;
  } catch (error) {
    throw error instanceof DataError || error instanceof FormatError ? error : new FormatError("an array is damaged");
  } finally {
    reader.cancel().catch(() => {}); // a stream that has failed rejects this too
  }
}

/** Yield a member's content in blocks. After the last one, throw `FormatError` if its size or checksum is wrong.
 * @param {Blob} file @param {Member} member @returns {AsyncGenerator<Uint8Array>} */
export async function* readMember(file, member) {
  if (member.flags & ENCRYPTED_FLAG) throw new FormatError("it is protected by a password");
  if (![STORED, DEFLATED].includes(member.method)) throw new FormatError("it is compressed in a way that NumPy is not");
  const packed = packedBlocks(file, member);
  let [sizeBytes, crc] = [0, 0];
  for await (const block of member.method === STORED ? packed : inflated(packed)) {
    sizeBytes += block.length;
    if (sizeBytes > member.sizeBytes) break;
    crc = crc32(block, crc);
    yield block;
  }
  if (sizeBytes !== member.sizeBytes || crc !== member.crc) throw new FormatError("an array is damaged");
}
