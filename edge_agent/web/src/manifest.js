/**
 * A bundle's manifest: it describes the model's data, tensors and graphs. Fields keep their JSON names, and
 * `docs/protocol.md` specifies them.
 */

import { sizeOf, TYPED_ARRAYS } from "./arrays.js";

/**
 * @typedef {import("./arrays.js").Dtype} Dtype
 * @typedef {import("./arrays.js").NdArray} NdArray
 * @typedef {"sgd" | "momentum"} StepKind Which of a bundle's two training graphs.
 * @typedef {{sha256: string, size_bytes: number}} FileEntry
 * @typedef {{lr: number, momentum: number, weight_decay: number, proximal_mu: number}} SgdSettings
 */

/**
 * @typedef {object} Column One array of the data: a model input or the target.
 * @property {string} name
 * @property {Dtype} dtype
 * @property {number[]} shape Of one example.
 * @property {number | null} limit If the values are indices, they must be below this.
 * @property {boolean} allows_nan
 * @property {number | null} padding If set, the first axis is a sequence of any length up to `shape[0]`.
 * @property {boolean} is_mask
 */

/**
 * @typedef {{name: string, keys: string[], dtype: Dtype, shape: number[]}} Tensor A parameter or buffer.
 * @typedef {{classes: number, axis: number | null, ignored: number | null, is_cross_entropy: boolean,
 *   threshold: number | null, also_ignored: number[]}} Labels
 * @typedef {{combine: "sum" | "max" | "min" | "size" | "rows" | "fixed", dtype: Dtype, axis: number | null,
 *   shape: number[]}} Part An intermediate value of the loss.
 * @typedef {{count: number, is_multi_label: boolean, has_scores: boolean, lowest: number}} ClassOutputs
 * @typedef {{parts: Part[], finish: string, max_rows: number, is_poolable: boolean, labels_per_row: number,
 *   has_cross_entropy: boolean, classes: ClassOutputs | null, estimate: string | null,
 *   masked_targets: [number, number][]}} Scoring
 * @typedef {{kind: "uniform" | "normal", fixed: number, per_example: number, by_length: [number, number][]}} Noise
 * @typedef {{fixed: number, per_example: number, by_length?: [number, number, number][]}} PerBatch
 * @typedef {{recipe: SgdSettings, seed: number, ranges: [number, number][], losses: number[], sketches: number[][],
 *   tolerance?: number | null}} KnownAnswer
 * @typedef {{features: Column[], constants: number[], operations: PerBatch, working_bytes: PerBatch,
 *   suffix_train_operations: Record<StepKind, PerBatch>, suffix_eval_operations: PerBatch,
 *   suffix_eval_bytes: PerBatch, suffix_train_bytes?: Record<StepKind, PerBatch> | null}} Prefix
 * @typedef {{height: number, width: number, channels: "grey" | "rgb" | "bgr", resize: number[],
 *   resample: "nearest" | "lanczos" | "bilinear" | "bicubic" | "box" | "hamming", mean: number[], std: number[],
 *   channels_last: boolean, margin_rounding: "down" | "even"}} Images
 * @typedef {{kind: "classes" | "next_token" | "yes_no" | "values" | "none", names: string[], output: number,
 *   batch_axis: number, class_axis: number | null, lowest: number, probabilities: boolean,
 *   per_token: boolean}} Prediction
 * @typedef {{divisors: string, inputs: number[], noise_groups: [number, number][]}} Accumulation
 */

/**
 * @typedef {object} Manifest As `parseManifest` returns it, with the defaults of absent fields filled in.
 * @property {number} format
 * @property {Column[]} inputs
 * @property {Column} target
 * @property {Labels | null} labels
 * @property {number} min_batch
 * @property {number} min_length
 * @property {Noise[]} train_noise
 * @property {Noise[]} eval_noise
 * @property {Tensor[]} parameters
 * @property {Tensor[]} buffers
 * @property {Tensor[]} frozen
 * @property {(string | null)[]} frozen_hashes Null for a tensor that no graph reads. Empty in a bundle of format 1.
 * @property {Record<string, FileEntry>} files
 * @property {Partial<Record<StepKind, KnownAnswer>>} known_answers
 * @property {Record<StepKind, PerBatch>} train_operations
 * @property {Record<StepKind, PerBatch>} train_bytes
 * @property {PerBatch} eval_operations
 * @property {PerBatch | null} eval_bytes
 * @property {Scoring | null} scoring
 * @property {"int8" | null} quantization
 * @property {string | null} integer_check
 * @property {Images | null} images
 * @property {Prefix | null} prefix
 * @property {Prediction | null} prediction
 * @property {Accumulation | null} accumulation
 * @property {string[]} class_names
 * @property {object | null} table
 * @property {{roles: string[], target: string, pad_id: number} | null} text
 */

export const BUNDLE_FORMAT = 2;
export const FROZEN_FILE = "frozen.bin";
export const EVAL_GRAPH = "evaluate.onnx";
export const PREDICT_GRAPH = "predict.onnx";
export const PREFIX_GRAPH = "prefix.onnx";

const COLUMN = { limit: null, allows_nan: false, padding: null, is_mask: false };
const LABELS = { axis: null, ignored: null, is_cross_entropy: false, threshold: null, also_ignored: [] };
const IMAGES = { channels_last: false, margin_rounding: "even" };
export const PREDICTION_DEFAULTS = {
  names: [],
  output: 0,
  batch_axis: 0,
  class_axis: null,
  lowest: 0,
  probabilities: false,
  per_token: false,
};
const MANIFEST = {
  min_length: 1,
  frozen_hashes: [],
  eval_bytes: null,
  quantization: null,
  integer_check: null,
  accumulation: null,
  class_names: [],
  table: null,
  text: null,
};

/** @template T @param {object} defaults @param {T} given @returns {T} */
function filled(defaults, given) {
  return { ...defaults, ...given };
}

/** Return a column from JSON with its absent fields filled in. @param {Column} given */
export function filledColumn(given) {
  return filled(COLUMN, given);
}

/** Return a model's labels from JSON with their absent fields filled in. @param {Labels | null} given */
export function filledLabels(given) {
  return given ? filled(LABELS, given) : null;
}

/** @param {Scoring} given @returns {Scoring} */
function filledScoring(given) {
  return {
    ...filled({ estimate: null, masked_targets: [] }, given),
    parts: given.parts.map((part) => filled({ axis: null, shape: [] }, part)),
    classes: given.classes ? filled({ is_multi_label: false, has_scores: false, lowest: 0 }, given.classes) : null,
  };
}

/** @param {Manifest} given @returns {Manifest} */
function filledManifest(given) {
  const noise = (/** @type {Noise[]} */ list) => list.map((each) => filled({ by_length: [] }, each));
  return {
    ...filled(MANIFEST, given),
    inputs: given.inputs.map(filledColumn),
    target: filledColumn(given.target),
    train_noise: noise(given.train_noise),
    eval_noise: noise(given.eval_noise),
    labels: filledLabels(given.labels),
    scoring: given.scoring ? filledScoring(given.scoring) : null,
    images: given.images ? filled(IMAGES, given.images) : null,
    prefix: given.prefix ? { ...given.prefix, features: given.prefix.features.map(filledColumn) } : null,
    prediction: given.prediction ? filled(PREDICTION_DEFAULTS, given.prediction) : null,
  };
}

/** Throw unless the manifest's types are known and its tensors fill their files. @param {Manifest} manifest */
function check(manifest) {
  for (const { name, dtype, shape } of [...columnsOf(manifest), ...weightsOf(manifest), ...manifest.frozen]) {
    if (!Object.hasOwn(TYPED_ARRAYS, dtype) || !shape.every((length) => Number.isSafeInteger(length) && length >= 0)) {
      throw new Error(`${name} has an unknown type or shape`);
    }
  }
  for (const [name, tensors] of Object.entries({
    "weights.bin": weightsOf(manifest),
    [FROZEN_FILE]: manifest.frozen,
  })) {
    if (tensors.reduce((sum, tensor) => sum + bytesOf(tensor), 0) !== manifest.files[name]?.size_bytes) {
      throw new Error(`its tensors do not add up to the size of ${name}`);
    }
  }
  if (manifest.frozen_hashes.length && manifest.frozen_hashes.length !== manifest.frozen.length) {
    throw new Error("it does not give one hash for each frozen tensor");
  }
}

/**
 * Read the content of `manifest.json`. Throw if it is invalid or of a newer format.
 * @param {Uint8Array | string} content
 * @returns {Manifest}
 */
export function parseManifest(content) {
  try {
    const given = JSON.parse(typeof content === "string" ? content : new TextDecoder().decode(content));
    if (given.format > BUNDLE_FORMAT) {
      throw new Error(`bundle format ${given.format} is newer than ${BUNDLE_FORMAT}; upgrade fedwatt-web`);
    }
    const manifest = filledManifest(given);
    check(manifest);
    return manifest;
  } catch (cause) {
    throw new Error(`the model's manifest is invalid: ${cause instanceof Error ? cause.message : cause}`, { cause });
  }
}

/** @param {{dtype: Dtype, shape: readonly number[]}} tensor */
export function bytesOf({ dtype, shape }) {
  return sizeOf(shape) * TYPED_ARRAYS[dtype].BYTES_PER_ELEMENT;
}

/** Return the tensors that training changes, in the order in which they travel.
 * @template T @param {{parameters: readonly T[], buffers: readonly T[]}} manifest */
export function weightsOf(manifest) {
  return [...manifest.parameters, ...manifest.buffers];
}

/** Return the arrays of a batch, in order: the inputs, then the target.
 * @param {Pick<Manifest, "inputs" | "target">} manifest */
export function columnsOf(manifest) {
  return [...manifest.inputs, manifest.target];
}

/** Return the name of a training graph's file. @param {StepKind} kind */
export function graphFile(kind) {
  return `train_${kind}.onnx`;
}

/** Return the name of the file that has the part of a graph after the frozen prefix. @param {string} name */
export function suffixFile(name) {
  return `suffix_${name}`;
}

/** Return the greatest length of a row, or null if the model's shapes are fixed.
 * @param {Pick<Manifest, "inputs">} manifest */
export function maxLength(manifest) {
  return manifest.inputs.find((column) => column.padding !== null)?.shape[0] ?? null;
}

/**
 * Return the length to which a batch of sequences is padded, or 1 if the model's shapes are fixed.
 * @param {Manifest} manifest @param {readonly NdArray[]} batch
 */
export function lengthOf(manifest, batch) {
  const index = manifest.inputs.findIndex((column) => column.padding !== null);
  return index < 0 ? 1 : batch[index].shape[1];
}

/** Return the shape of one example in a batch of this length. @param {Column} column @param {number} length */
export function shapeAt(column, length) {
  return column.padding === null ? column.shape : [length, ...column.shape.slice(1)];
}

/** Return how many values a random input has. @param {Noise} noise @param {number} rows @param {number} length */
export function noiseSize(noise, rows, length) {
  const terms = [[noise.fixed, noise.per_example], ...noise.by_length];
  return terms.reduce((sum, [fixed, perExample], power) => sum + (fixed + perExample * rows) * length ** power, 0);
}

/**
 * Cut bytes into the tensors that lie end to end in them. Each is a view, unless its numbers would not be aligned.
 * @param {readonly {dtype: Dtype, shape: readonly number[]}[]} tensors @param {Uint8Array} bytes
 * @returns {NdArray[]}
 */
export function splitTensors(tensors, bytes) {
  let offset = 0;
  return tensors.map((tensor) => {
    const Typed = TYPED_ARRAYS[tensor.dtype];
    let piece = bytes.subarray(offset, offset + bytesOf(tensor));
    offset += bytesOf(tensor);
    if (offset > bytes.length) throw new Error("a file of the model is shorter than its tensors");
    if (piece.byteOffset % Typed.BYTES_PER_ELEMENT) piece = new Uint8Array(piece);
    const data = new Typed(/** @type {ArrayBuffer} */ (piece.buffer), piece.byteOffset, sizeOf(tensor.shape));
    return { dtype: tensor.dtype, shape: [...tensor.shape], data };
  });
}
