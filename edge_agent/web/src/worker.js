/** The worker behind an `Engine`. It takes one job at a time, and answers with progress and a result or a failure. */

import { letEventsRun } from "./event_loop.js";
import { asSessionError } from "./training/errors.js";
import { Workspace } from "./training/workspace.js";

/** @import {FromWorker, Job, Settings, ToWorker} from "./training/types.js" */

const LISTEN_EVERY_MS = 25;
const REPORT_EVERY_MS = 200;
const CANCELLED = new Error("cancelled");

const workspace = new Workspace();
let isCancelled = false;
let listenedMs = 0;
let reportedMs = 0;

/** @param {FromWorker} message @param {Transferable[]} transfer */
function post(message, transfer = []) {
  globalThis.postMessage(message, { transfer });
}

function report() {
  const { progress } = workspace;
  if (progress) post({ kind: "progress", progress });
  reportedMs = performance.now();
}

/** Report progress, let a message arrive, and throw if the job has been cancelled. */
async function checkpoint() {
  if (performance.now() - reportedMs >= REPORT_EVERY_MS) report();
  if (performance.now() - listenedMs >= LISTEN_EVERY_MS) {
    await letEventsRun(); // steps never do that by themselves
    listenedMs = performance.now();
  }
  if (isCancelled) throw CANCELLED;
}

/** @param {Job} job @param {Settings} settings */
async function run(job, settings) {
  isCancelled = false;
  try {
    if (job.kind === "prediction") {
      post({ kind: "result", result: await workspace.predict(job.request, settings, checkpoint) });
      return;
    }
    const result = await workspace.runSession(job.request, settings, checkpoint);
    report();
    const buffers = [result.delta, result.residual, result.local, result.model].flatMap((bytes) => bytes?.buffer ?? []);
    post({ kind: "result", result }, buffers);
  } catch (error) {
    report();
    const isPrivate = job.kind === "session" && Boolean(job.request.assign.privacy);
    const { kind, message, detail } = asSessionError(error, isPrivate);
    post(error === CANCELLED ? { kind: "cancelled" } : { kind: "failure", failure: { kind, message, detail } });
  } finally {
    workspace.endJob();
  }
}

globalThis.addEventListener("message", (/** @type {MessageEvent<ToWorker>} */ { data }) => {
  if (data.kind === "cancel") isCancelled = true;
  else run(data, data.settings);
});
