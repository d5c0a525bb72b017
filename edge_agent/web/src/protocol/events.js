/**
 * The types of what the session logic is told, and of what it asks its driver to do.
 *
 * @import { StoredJournal } from "./journal.js"
 * @import { Assign, Call, Census, Log, Noted, Offer, Probe, Receipt, Release, UpMessage, Usage } from "./types.js"
 */

/**
 * @typedef {object} Obstacles Why the device cannot do each kind of work now, or "" if it can.
 * @property {string} training
 * @property {string} upload Sending a delta that is already finished.
 * @property {string} delivery
 */

/**
 * A message from the coordinator, which has a `body`, or a report from the driver.
 *
 * @typedef {{kind: "call", body: Call}
 *   | {kind: "noted", body: Noted}
 *   | {kind: "census", body: Census}
 *   | {kind: "probe", body: Probe}
 *   | {kind: "assign", body: Assign}
 *   | {kind: "release", body: Release}
 *   | {kind: "receipt", body: Receipt}
 *   | {kind: "online" | "tick" | "stopping" | "downloaded"}
 *   | {kind: "obstacles", obstacles: Obstacles}
 *   | {kind: "approval", run: string, isApproved: boolean}
 *   | {kind: "screen", isHeld: boolean}
 *   | {kind: "model", final: string | null}
 *   | {kind: "renamed", instance: string}
 *   | {kind: "moved", size_bytes: number}
 *   | {kind: "counted", counters: Partial<Usage>}
 *   | {kind: "trained", offer: Omit<Offer, "session">}
 *   | {kind: "faulted", detail: string}} Event
 */

/**
 * @typedef {{kind: "send", message: UpMessage}
 *   | {kind: "save", journal: StoredJournal}
 *   | {kind: "ask", run: string}
 *   | {kind: "download" | "train", assign: Assign}
 *   | {kind: "halt", log: Log}} Action
 */

export {};
