/** Reads from an ONNX file the two things that ONNX Runtime does not tell: the types that it uses, and its checks. */

import { GraphError } from "./errors.js";

/** @typedef {{types: Set<number>, checks: Set<string>}} Findings */

// The numbers of the fields in onnx.proto that are read here, by message.
const MODEL = { graph: 7 };
const GRAPH = { node: 1, initializer: 5, input: 11 };
const NODE = { name: 3, opType: 4, attribute: 5 };
const ATTRIBUTE = { name: 1, integer: 3, tensor: 5, graph: 6 };
const TENSOR = { dataType: 2 };
const INPUT_TYPE_PATH = [2, 1, 1]; // the type of a value, which is a tensor's, and its element type
const [VARINT, LENGTH_DELIMITED] = [0, 2];
/** @type {Record<number, number>} */
const FIXED_SIZES = { 1: 8, 5: 4 }; // the bytes that each other wire type takes

const decoder = new TextDecoder();

/** The fields of one Protocol Buffers message. */
class Message {
  /** @type {[number, number | Uint8Array][]} */ #fields = [];

  /** @param {Uint8Array} bytes */
  constructor(bytes) {
    let at = 0;
    const varint = () => {
      let value = 0;
      for (let shift = 0; at < bytes.length && shift < 64; shift += 7) {
        value += (bytes[at] & 0x7f) * 2 ** shift;
        if (bytes[at++] < 0x80) return value;
      }
      throw new GraphError("a graph of the model is not a valid ONNX file");
    };
    while (at < bytes.length) {
      const tag = varint();
      const [number, wireType] = [Math.floor(tag / 8), tag % 8];
      if (wireType === VARINT) {
        this.#fields.push([number, varint()]);
        continue;
      }
      const size = wireType === LENGTH_DELIMITED ? varint() : FIXED_SIZES[wireType];
      if (!(at + size <= bytes.length)) throw new GraphError("a graph of the model is not a valid ONNX file");
      this.#fields.push([number, bytes.subarray(at, at + size)]);
      at += size;
    }
  }

  /** @param {number} number */
  integers(number) {
    return this.#fields.flatMap(([each, value]) => (each === number && typeof value === "number" ? [value] : []));
  }

  /** @param {number} number */
  messages(number) {
    return this.#bytes(number).map((bytes) => new Message(bytes));
  }

  /** @param {number} number */
  text(number) {
    return decoder.decode(this.#bytes(number).at(-1));
  }

  /** @param {number} number */
  #bytes(number) {
    return this.#fields.flatMap(([each, value]) => (each === number && typeof value !== "number" ? [value] : []));
  }
}

/** A type can enter a graph only through an input, a constant or a cast. @param {Message} graph @param {Findings} found */
function scan(graph, found) {
  const [type, tensorType, elementType] = INPUT_TYPE_PATH;
  const inputs = graph.messages(GRAPH.input).flatMap((input) => input.messages(type));
  const types = inputs.flatMap((input) => input.messages(tensorType)).flatMap((each) => each.integers(elementType));
  const constants = graph.messages(GRAPH.initializer);
  for (const node of graph.messages(GRAPH.node)) {
    const check = /^check \d+: (.*)/s.exec(node.text(NODE.name));
    if (check) found.checks.add(check[1]);
    for (const attribute of node.messages(NODE.attribute)) {
      if (node.text(NODE.opType) === "Cast" && attribute.text(ATTRIBUTE.name) === "to") {
        types.push(...attribute.integers(ATTRIBUTE.integer));
      }
      constants.push(...attribute.messages(ATTRIBUTE.tensor));
      for (const body of attribute.messages(ATTRIBUTE.graph)) scan(body, found);
    }
  }
  for (const each of [...types, ...constants.flatMap((tensor) => tensor.integers(TENSOR.dataType))])
    found.types.add(each);
}

/**
 * @typedef {object} GraphFile
 * @property {Uint8Array} bytes
 * @property {Set<number>} types ONNX's numbers of the types of its values.
 * @property {string[]} checks The distinct messages of the nodes that fail on a label or index out of range.
 */

/** @param {Uint8Array | string} file Its bytes, or those in Base64. @returns {GraphFile} */
export function readGraphFile(file) {
  const bytes = typeof file === "string" ? Uint8Array.from(atob(file), (char) => char.charCodeAt(0)) : file;
  /** @type {Findings} */
  const found = { types: new Set(), checks: new Set() };
  for (const graph of new Message(bytes).messages(MODEL.graph)) scan(graph, found);
  return { bytes, types: found.types, checks: [...found.checks] };
}
