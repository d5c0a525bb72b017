/** A tensor that ONNX Runtime holds, in its heap or on the GPU. It stays there until it is released. */

import { sizeOf, TYPED_ARRAYS } from "../arrays.js";
import { LOCATIONS, ONNX_TYPES } from "./api.js";

/**
 * @typedef {import("../arrays.js").NdArray} NdArray
 * @typedef {import("../arrays.js").Dtype} Dtype
 * @typedef {import("./backend.js").Backend} Backend
 */

const DTYPES = new Map(Object.entries(ONNX_TYPES).map(([dtype, number]) => [number, /** @type {Dtype} */ (dtype)]));

export class Value {
  #backend;
  #ownedData;
  #gpuSession;

  /**
   * @param {Backend} backend @param {number} handle
   * @param {{ownedData?: number, gpuSession?: number}} place Memory to free with it, or the session whose GPU has it.
   */
  constructor(backend, handle, { ownedData = 0, gpuSession = 0 } = {}) {
    this.#backend = backend;
    this.#ownedData = ownedData;
    this.#gpuSession = gpuSession;
    this.handle = handle;
  }

  /** Copy an array into the heap. @param {Backend} backend @param {NdArray} array */
  static of(backend, { dtype, shape, data }) {
    if (!(data instanceof TYPED_ARRAYS[dtype]) || data.length !== sizeOf(shape)) {
      throw new Error(`an array does not hold the ${dtype} values of its shape [${shape}]`);
    }
    const ownedData = backend.copyIn(data);
    try {
      const handle = backend.withScratch((scratch) => {
        const sizes = scratch.copy(Uint32Array.from(shape));
        const type = ONNX_TYPES[dtype];
        return backend.api._OrtCreateTensor(type, ownedData, data.byteLength, sizes, shape.length, LOCATIONS.heap);
      });
      return new Value(backend, backend.made(handle), { ownedData });
    } catch (error) {
      backend.api._free(ownedData);
      throw error;
    }
  }

  /** Return the tensor's own values, which must be in the heap, to read or change before it is released. */
  view() {
    const { dtype, shape, pointer, size } = this.#describe();
    const { buffer } = this.#backend.bytesAt(pointer, size);
    return new TYPED_ARRAYS[dtype](/** @type {ArrayBuffer} */ (buffer), size ? pointer : 0, sizeOf(shape));
  }

  /** Return a copy of the tensor. @returns {Promise<NdArray>} */
  async read() {
    const { dtype, shape, pointer, size } = this.#describe();
    const buffer =
      this.#gpuSession && size
        ? await this.#backend.download(pointer, size, this.#gpuSession)
        : this.#backend.bytesAt(pointer, size).slice().buffer;
    return { dtype, shape, data: new TYPED_ARRAYS[dtype](buffer) };
  }

  release() {
    if (!this.handle || this.#backend.failure) return;
    this.#backend.api._OrtReleaseTensor(this.handle);
    this.#backend.api._free(this.#ownedData);
    this.handle = 0;
  }

  #describe() {
    const backend = this.#backend;
    return backend.withScratch((scratch) => {
      const [type, data, sizes, rank] = scratch.words(4);
      backend.succeeded(backend.api._OrtGetTensorData(this.handle, type, data, sizes, rank));
      const shape = Array.from({ length: backend.word(rank) }, (_, axis) => backend.word(backend.word(sizes), axis));
      backend.api._OrtFree(backend.word(sizes));
      const dtype = DTYPES.get(backend.word(type));
      if (!dtype) throw new Error(`an output has ONNX's type ${backend.word(type)}, which no bundle uses`);
      return { dtype, shape, pointer: backend.word(data), size: sizeOf(shape) * TYPED_ARRAYS[dtype].BYTES_PER_ELEMENT };
    });
  }
}

/** @param {Record<string, Value>} values */
export function releaseAll(values) {
  for (const value of Object.values(values)) value.release();
}
