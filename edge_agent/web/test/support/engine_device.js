/** A device for the tests in tests/web: it gives an `Engine` the files of a site's folder, and keeps its results. */

import { Engine, filesNeeded, predictionFiles } from "../../src/engine.js";
import { parseManifest } from "../../src/manifest.js";
import { parseAssign } from "../../src/protocol/messages.js";

const engines = new Map(); // by memory limit, so that most tests share one worker, as a device's sessions do
const stored = new Map(); // by folder

export function engineWith(memoryBytes) {
  const options = { runtimeUrl: "/vendor/", threads: 1, memoryBytes: memoryBytes ?? undefined };
  if (!engines.has(memoryBytes)) {
    for (const [key, engine] of engines) if (key) engine.close();
    engines.set(memoryBytes, new Engine(options));
  }
  return engines.get(memoryBytes);
}

async function fetchBlob(path) {
  const response = await fetch(path);
  if (!response.ok) throw new Error(`${path}: status ${response.status}`);
  return response.blob();
}

async function fetchFiles(folder, blobs) {
  const entries = blobs.map(async ({ sha256 }) => [sha256, await fetchBlob(`${folder}/cache/${sha256}`)]);
  return Object.fromEntries(await Promise.all(entries));
}

function toBase64(bytes) {
  return bytes && btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}

/** Return photos as a page built with Vue or Svelte holds them, behind proxies. */
async function reactivePhotos(folder, labelsByFile) {
  const photos = await Promise.all(labelsByFile.map(([name]) => fetchBlob(`${folder}/${name}`)));
  const labels = labelsByFile.map(([, label]) => label);
  return new Proxy({ photos: new Proxy(photos, {}), labels: new Proxy(labels, {}) }, {});
}

/** Return the request for a session, with only the files that `filesNeeded` names. */
export async function requestFor({ folder, assign: json, minRows, photos }, needed = filesNeeded) {
  const assign = parseAssign(json);
  const manifest = parseManifest(await (await fetchBlob(`${folder}/cache/${assign.manifest.sha256}`)).text());
  const files = await fetchFiles(folder, needed(assign, manifest));
  const weights = await fetchBlob(`${folder}/cache/${assign.weights.sha256}`);
  const examples = photos ? await reactivePhotos(folder, photos) : { npz: await fetchBlob(`${folder}/data.npz`) };
  return { assign, manifest, files, weights, examples, minRows, ...stored.get(folder) };
}

/** Screen and run a session. Return its result or its error, with every report of progress. */
export async function session(call) {
  const engine = engineWith(call.memoryBytes);
  const reports = [];
  let isScreened = false;
  try {
    const request = await requestFor(call, () => []);
    engine.screen(request.assign, request.manifest, call.minRows);
    isScreened = true;
    request.files = await fetchFiles(call.folder, filesNeeded(request.assign, request.manifest));
    const { delta, residual, local, model, ...rest } = await engine.run(request, (report) => reports.push(report));
    stored.set(call.folder, { residual, local: local ?? request.local });
    return { ...rest, reports, delta: toBase64(delta), local: toBase64(local), model: toBase64(model) };
  } catch ({ kind, message, detail }) {
    return { error: { kind, message, detail, isScreened }, reports };
  }
}

/** Predict on the device's own rows, with the weights of an assignment and any local tensors. */
export async function predict(call) {
  const { assign, local, ...request } = await requestFor(call, (_, manifest) => predictionFiles(manifest));
  const own = local && { positions: assign.personal.local, bytes: local };
  return engineWith(call.memoryBytes).predict({ ...request, encoding: assign.compression.download, local: own });
}
