/** Runs the data layer on cases that a Python test makes, under Node or in a browser. Bytes travel as Base64. */

import { TYPED_ARRAYS } from "../../src/arrays.js";
import { classNumbers } from "../../src/data/classes.js";
import {
  augment,
  DataError,
  DataLoader,
  describeSkipped,
  hasRows,
  holdOut,
  loadInputs,
  rowLengths,
} from "../../src/data/index.js";
import { checkNpz } from "../../src/data/npz/check.js";
import { range } from "../../src/data/numbers.js";
import { shrinkPhoto } from "../../src/data/photos/shrink.js";
import { parseManifest } from "../../src/manifest.js";
import { decodeLabels, decodeOutputs } from "../../src/prediction/decoding.js";
import { predict } from "../../src/prediction/predict.js";

const bytesOf = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const textOf = (bytes) => btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
const arrayOf = ({ dtype, shape, data }) => ({ dtype, shape, data: new TYPED_ARRAYS[dtype](bytesOf(data).buffer) });
const jsonOf = ({ dtype, shape, data }) => ({ dtype, shape, data: textOf(new Uint8Array(data.buffer)) });
const blobOf = (text) => new Blob([bytesOf(text)]);
const all = (data) => range(0, data.size);

function examplesOf({ npz, photos, labels }) {
  return npz === undefined ? { photos: photos.map(blobOf), labels } : { npz: blobOf(npz) };
}

/** Return how many pictures are decoded during `work`. */
async function countDecodes(work) {
  const original = globalThis.createImageBitmap;
  let count = 0;
  globalThis.createImageBitmap = (...given) => {
    count++;
    return original(...given);
  };
  await work().finally(() => Object.assign(globalThis, { createImageBitmap: original }));
  return count;
}

const JOBS = {
  async load(given, manifest) {
    const data = await new DataLoader().load(examplesOf(given), manifest);
    const rows = given.rows ?? all(data);
    const [, heldOut] = holdOut(data, given.holdout, manifest.min_batch);
    return {
      size: data.size,
      batch: data.take(rows).map(jsonOf),
      targets: jsonOf(data.targets(rows)),
      heldOut: heldOut?.take(all(heldOut)).map(jsonOf) ?? null,
      lengths: [...rowLengths(manifest, data)],
      meetsFloor: (given.floors ?? []).map((floor) => hasRows(data, manifest, floor)),
      note: data.skipped.length ? describeSkipped(data.skipped) : null,
    };
  },
  async reload({ sessions }, manifest) {
    const [loader, results] = [new DataLoader(), []];
    for (const session of sessions) {
      let data;
      const decodes = await countDecodes(async () => {
        data = await loader.load(examplesOf(session), manifest);
      });
      results.push({ decodes, fingerprint: data.fingerprint });
    }
    return results;
  },
  async inputs(given, manifest) {
    const data = await loadInputs(examplesOf(given), manifest);
    return (await data.take(all(data))).map(jsonOf);
  },
  async check(given) {
    const { inputs, target, labels } = JSON.parse(given.manifest); // as a task's summary has them, without defaults
    return checkNpz(blobOf(given.npz), [...inputs, target], labels);
  },
  async shrink({ photo }) {
    const copies = Object.entries(await shrinkPhoto(blobOf(photo)));
    const texts = copies.map(async ([name, blob]) => [name, textOf(new Uint8Array(await blob.arrayBuffer()))]);
    return Object.fromEntries(await Promise.all(texts));
  },
  async predict(given, manifest) {
    const { loadRuntime, readBundle } = await import("./runtime.js");
    const { named } = await import("../../src/runtime/index.js");
    const { weights, frozen, read } = await readBundle(given.bundle);
    const graph = await (await loadRuntime()).open(await read("predict.onnx"));
    async function run(inputs) {
      const feeds = { ...named("d", inputs), ...named("w", weights), ...named("f", frozen) };
      const outputs = await graph.run(feeds, graph.outputs);
      return graph.outputs.map((name) => outputs[name]);
    }
    return predict(examplesOf(given), manifest, run, 7);
  },
  classes: ({ labels }, manifest) => classNumbers(labels, manifest),
  augment: ({ batch, flips, windows }, manifest) => augment(batch.map(arrayOf), manifest, flips, windows).map(jsonOf),
  decode: ({ output, count, lengths }, manifest) => decodeOutputs(manifest, [arrayOf(output)], count, lengths),
  decodeLabels: ({ output }, manifest) => decodeLabels(manifest, arrayOf(output)),
};

/** Return for each case its `value`, or the `refusal` and `detail` of its `DataError`. */
export default async function run(cases) {
  const outcomes = [];
  for (const given of cases) {
    try {
      outcomes.push({ value: await JOBS[given.job](given, given.manifest && parseManifest(given.manifest)) });
    } catch (error) {
      if (!(error instanceof DataError)) throw error;
      outcomes.push({ refusal: error.message, detail: error.detail });
    }
  }
  return outcomes;
}
