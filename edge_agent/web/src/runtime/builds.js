/**
 * Fetches and compiles one of onnxruntime-web's two builds.
 *
 * - `plain` runs every graph, on the CPU.
 * - `webgpu` runs on the GPU and on the CPU, but lacks float64 and int16. It needs JavaScript Promise Integration (JSPI).
 *   The package's build for browsers without that is half as large again, which is too much for a first visit.
 */

import { LoadError, UnusableError } from "./errors.js";

/**
 * @typedef {"plain" | "webgpu"} BuildName
 * @typedef {import("./api.js").Api & import("./api.js").GpuApi} Api
 * @typedef {(threads: number) => Promise<Api>} Build Makes an instance, which has a heap and threads of its own.
 */

const FILES = { plain: "ort-wasm-simd-threaded", webgpu: "ort-wasm-simd-threaded.jspi" };

/** @param {URL} url */
async function compile(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`status ${response.status}`);
  // Only this way does a browser keep the machine code for the next visit, and it needs the right media type.
  if (response.headers.get("Content-Type") === "application/wasm") return WebAssembly.compileStreaming(response);
  return WebAssembly.compile(await response.arrayBuffer());
}

/** Return the error for a build that could not be fetched, compiled or started. @param {unknown} cause */
function failure(cause) {
  if (cause instanceof WebAssembly.CompileError && !/magic/i.test(cause.message)) {
    return new UnusableError(`this browser cannot run ONNX Runtime; update it (${cause.message})`);
  }
  const reason = cause instanceof Error ? cause.message : String(cause);
  return new LoadError(
    `ONNX Runtime could not be loaded; check the connection (${reason})`,
    "its runtime did not load",
  );
}

/** @param {string} runtimeUrl The folder with the package's files. @param {BuildName} name @returns {Promise<Build>} */
export async function loadBuild(runtimeUrl, name) {
  if (typeof WebAssembly === "undefined") {
    throw new UnusableError("WebAssembly is switched off in this browser, as in Lockdown Mode; allow it for this site");
  }
  const script = new URL(`${FILES[name]}.mjs`, runtimeUrl);
  const [{ default: start }, binary] = await Promise.all([
    import(/* @vite-ignore */ /* webpackIgnore: true */ script.href),
    // Under Node, the script reads the binary from its own folder.
    script.protocol === "file:" ? null : compile(new URL(`${FILES[name]}.wasm`, runtimeUrl)),
  ]).catch((cause) => Promise.reject(failure(cause)));
  return (numThreads) =>
    new Promise((resolve, reject) => {
      /** @type {(imports: WebAssembly.Imports, done: (...made: unknown[]) => void) => void} */
      const instantiateWasm = (imports, done) => {
        if (binary) WebAssembly.instantiate(binary, imports).then((instance) => done(instance, binary), reject);
      };
      start(binary ? { numThreads, instantiateWasm } : { numThreads }).then(resolve, reject);
    }).catch((cause) => Promise.reject(failure(cause)));
}
