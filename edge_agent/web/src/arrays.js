/** Typed arrays with a shape, whose element types are named as in NumPy. */

export const TYPED_ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  int64: BigInt64Array,
  int32: Int32Array,
  int16: Int16Array,
  int8: Int8Array,
  uint8: Uint8Array,
  bool: Uint8Array,
};

/**
 * @typedef {keyof typeof TYPED_ARRAYS} Dtype
 * @typedef {InstanceType<(typeof TYPED_ARRAYS)[Dtype]>} TypedArray
 * @typedef {{dtype: Dtype, shape: number[], data: TypedArray}} NdArray Row-major.
 */

/** Return the number of values in an array of this shape. @param {readonly number[]} shape */
export function sizeOf(shape) {
  return shape.reduce((size, length) => size * length, 1);
}

/** @param {Dtype} dtype @param {readonly number[]} shape @returns {NdArray} */
export function zeros(dtype, shape) {
  return { dtype, shape: [...shape], data: new TYPED_ARRAYS[dtype](sizeOf(shape)) };
}
