/**
 * The types of what onnxruntime-web's WebAssembly modules export: ONNX Runtime's C API, where every pointer and handle
 * is a number. A function that makes something returns 0 if it fails, and any other returns 0 if it succeeds.
 *
 * The package declares these in `lib/wasm/wasm-types.ts`. They may change in any release, so its version is pinned.
 */

/**
 * @typedef {object} Api
 * @property {Uint8Array} HEAPU8
 * @property {(size: number) => number} _malloc
 * @property {(pointer: number) => void} _free
 * @property {(pointer: number, type: "i32") => number} getValue
 * @property {(pointer: number) => string} UTF8ToString
 * @property {(name: string, content: Uint8Array) => void} mountExternalData
 * @property {() => void} unmountExternalData
 * @property {(threads: number, logLevel: number) => number} _OrtInit
 * @property {(code: number, message: number) => number} _OrtGetLastError
 * @property {(pointer: number) => number} _OrtFree
 * @property {(optimization: number, arena: boolean, pattern: boolean, mode: number, profiling: boolean,
 *   profilePrefix: number, logId: number, logLevel: number, verbosity: number, optimizedPath: number) => number}
 *   _OrtCreateSessionOptions
 * @property {(options: number) => number} _OrtReleaseSessionOptions
 * @property {(file: number, size: number, options: number) => Promise<number> | number} _OrtCreateSession
 * @property {(session: number) => number} _OrtReleaseSession
 * @property {(session: number, inputs: number, outputs: number) => number} _OrtGetInputOutputCount
 * @property {(session: number, index: number, name: number, metadata: number) => number} _OrtGetInputOutputMetadata
 * @property {(type: number, data: number, size: number, shape: number, rank: number, location: number) => number}
 *   _OrtCreateTensor
 * @property {(tensor: number, type: number, data: number, shape: number, rank: number) => number} _OrtGetTensorData
 * @property {(tensor: number) => number} _OrtReleaseTensor
 * @property {(session: number) => number} _OrtCreateBinding
 * @property {(binding: number, name: number, tensor: number) => Promise<number> | number} _OrtBindInput
 * @property {(binding: number, name: number, tensor: number, location: number) => number} _OrtBindOutput
 * @property {(binding: number) => number} _OrtClearBoundOutputs
 * @property {(binding: number) => number} _OrtReleaseBinding
 * @property {(session: number, binding: number, count: number, outputs: number, options: number) =>
 *   Promise<number> | number} _OrtRunWithBinding
 * @property {(logLevel: number, verbosity: number, terminate: boolean, tag: number) => number} _OrtCreateRunOptions
 */

/**
 * @typedef {object} GpuApi What only the build with WebGPU exports.
 * @property {(onDevice: (device: GPUDevice) => void) => void} webgpuInit
 * @property {() => void} webgpuRegisterDevice
 * @property {(session: number) => void} webgpuOnCreateSession
 * @property {(session: number) => void} webgpuOnReleaseSession
 * @property {(handle: number) => GPUBuffer} webgpuGetBuffer
 * @property {(buffer: GPUBuffer, size: number, session: number) => () => Promise<ArrayBuffer>} webgpuCreateDownloader
 * @property {(devices: number, count: number) => number} _OrtGetEpDevices
 * @property {(device: number) => number} _OrtEpDevice_EpName
 * @property {(options: number, devices: number, deviceCount: number, keys: number, values: number,
 *   keyCount: number) => Promise<number>} _OrtAppendExecutionProviderV2
 */

/** Where a tensor's values lie. */
export const LOCATIONS = { heap: 1, gpu: 4 };
/** The level of logging at which ONNX Runtime reports only fatal errors. */
export const FATAL_ONLY = 4;
/** ONNX's number for each type. */
export const ONNX_TYPES = { float32: 1, uint8: 2, int8: 3, int16: 5, int32: 6, int64: 7, bool: 9, float64: 11 };
