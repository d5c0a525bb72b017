/** Loads the runtime and bundles under Node, for tests. */

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { FROZEN_FILE, parseManifest, splitTensors, weightsOf } from "../../src/manifest.js";
import { Runtime } from "../../src/runtime/index.js";

export const RUNTIME_URL = new URL("../../../../node_modules/onnxruntime-web/dist/", import.meta.url).href;

export function loadRuntime() {
  return Runtime.load({ runtimeUrl: RUNTIME_URL, threads: 1 });
}

/** Return a bundle's manifest, first weights and frozen tensors, and a function that reads its other files. */
export function readBundle(folder) {
  const read = (name) => new Uint8Array(readFileSync(join(folder, name)));
  const manifest = parseManifest(read("manifest.json"));
  const weights = splitTensors(weightsOf(manifest), read("weights.bin"));
  return { manifest, weights, frozen: splitTensors(manifest.frozen, read(FROZEN_FILE)), read };
}
