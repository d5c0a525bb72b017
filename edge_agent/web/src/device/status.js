/**
 * An agent's status, and its wording for the person.
 *
 * @import { Phase } from "../protocol/meter.js"
 * @import { Totals } from "../protocol/journal.js"
 * @import { Blocker } from "./conditions.js"
 * @import { ModelKind, Models } from "./models.js"
 *
 * @typedef {"stopped" | "connecting" | "waiting" | "blocked" | "working" | "finished" | "refused"} StateName
 * @typedef {"" | "offline" | Blocker | "declined" | "unsuitable" | "other_tab" | "revoked" | "replaced"} Cause
 * @typedef {{state: StateName, cause: Cause, reason: string}} Standing `reason` is a sentence for the person.
 *
 * @typedef {object} Activity
 * @property {string | null} run
 * @property {number | null} version That of the current or last session.
 * @property {Phase | null} phase
 * @property {number | null} progress Through the phase, from 0 to 1, or null if it is unknown.
 * @property {readonly string[]} notes Remarks on the last session that the coordinator is not told.
 *
 * @typedef {{model: ModelKind | null, model_run: string | null, latest_run: string | null}} ModelStatus
 * @typedef {Readonly<Standing & Activity & Totals & ModelStatus>} Status
 */

/** @satisfies {Record<string, [StateName, Cause, string]>} */
const STANDINGS = {
  stopped: ["stopped", "", "Training is stopped."],
  connecting: ["connecting", "", "Connecting to the server."],
  offline: ["connecting", "offline", "The server cannot be reached. Training goes on when the connection is back."],
  no_run: ["waiting", "", "Connected, and waiting for a training run to start."],
  waiting: ["waiting", "", "Waiting for this device's turn."],
  asked: ["waiting", "", "Waiting for this run to be approved."],
  download: ["working", "", "Downloading the model."],
  compute: ["working", "", "Training on this device."],
  upload: ["working", "", "Sending the update."],
  delivery: ["working", "", "Getting the final model."],
  finished: ["finished", "", "The run has finished, and this device has its model."],
  hidden: ["blocked", "hidden", "Training goes on when this page is visible again."],
  battery: ["blocked", "battery", "Training goes on when this device is charging."],
  metered: ["blocked", "metered", "Training goes on when this device is on Wi-Fi, and is not saving data."],
  storage: ["blocked", "storage", "The browser's storage is full. Training goes on when you have freed some space."],
  no_storage: ["blocked", "storage", "The browser will not open its storage. Free some space, or allow site data."],
  declined: ["blocked", "declined", "This run has not been approved, so this device takes no part in it."],
  other_tab: ["blocked", "other_tab", "Another tab is training for this device. Close that one to go on here."],
  revoked: ["refused", "revoked", "This device's access has been revoked. Ask for a new link to take part again."],
  replaced: [
    "refused",
    "replaced",
    "Another browser is training with this device's identity. Each needs its own link.",
  ],
};

/** @type {Readonly<Activity>} */
export const NO_ACTIVITY = { run: null, version: null, phase: null, progress: null, notes: [] };

/** @param {keyof typeof STANDINGS} name @returns {Standing} */
export function standing(name) {
  const [state, cause, reason] = STANDINGS[name];
  return { state, cause, reason };
}

/** Return the standing of a device whose last session failed. @param {string} message @returns {Standing} */
export function unsuitable(message) {
  const reason = `The last session failed: ${message.replace(/\.$/, "")}.`;
  return { state: "blocked", cause: "unsuitable", reason };
}

/** @param {Models | null} models @returns {ModelStatus} */
export function modelStatus(models) {
  const model = models?.preferred ?? null;
  return { model, model_run: (model && models?.[model]?.run) ?? null, latest_run: models?.latest?.run ?? null };
}
