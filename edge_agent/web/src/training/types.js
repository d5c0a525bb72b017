/** What passes between the `Engine` and its worker. */

/**
 * @import {Examples} from "../data/types.js"
 * @import {Manifest} from "../manifest.js"
 * @import {Assign, Bytes, Encoding, Offer, Usage} from "../protocol/types.js"
 */

/**
 * @typedef {Blob | Uint8Array} Content A Blob reaches the worker without a copy, and is read only if it is needed.
 * @typedef {Record<string, Content>} Files The bundle's files and frozen tensors, by their SHA-256.
 * @typedef {{runtimeUrl: string, threads?: number, gpu?: "auto" | "off" | "any"}} RuntimeSettings
 * @typedef {RuntimeSettings & {memoryBytes: number}} Settings
 */

/**
 * @typedef {object} SessionRequest
 * @property {Assign} assign
 * @property {Manifest} manifest
 * @property {Files} files Those of `filesNeeded`.
 * @property {Content} weights As they were downloaded.
 * @property {Content | null} [residual] What compression lost in the session `assign.residual_of`.
 * @property {Content | null} [local] The local tensors from the device's last session of this run.
 * @property {Examples | null} examples May be null for a delivery that does not use data.
 * @property {number} minRows The row floor.
 */

/**
 * The usage that the computation decides. It holds only what the coordinator may learn.
 *
 * @typedef {Partial<Pick<Usage, "examples" | "steps" | "batched" | "loss" | "prefix_rows">>
 *   & Pick<Usage, "stepping_s" | "runtime">} ComputedUsage
 */

/**
 * @typedef {object} Progress
 * @property {ComputedUsage} usage
 * @property {number} fraction Of the planned steps, from 0 to 1. Like `steps`, it is only for the device's owner.
 * @property {number} steps
 */

/**
 * @typedef {object} SessionResult
 * @property {Bytes} delta
 * @property {Bytes | null} residual To keep, under error feedback.
 * @property {Bytes | null} local The new local tensors, or null if the old ones stay.
 * @property {Bytes | null} model In a delivery, the personal model's weights, if they differ from the global ones.
 * @property {Omit<Offer, "session" | "delta">} offer It holds only what the coordinator may learn.
 * @property {ComputedUsage} usage
 * @property {string[]} notes Sentences for the device's owner alone.
 */

/**
 * @typedef {object} PredictionRequest
 * @property {Manifest} manifest
 * @property {Files} files Those of `predictionFiles`.
 * @property {Content} weights
 * @property {Encoding} [encoding] That of `weights`, by default "none".
 * @property {{positions: number[], bytes: Content} | null} [local] Local tensors to put in.
 * @property {Examples} examples
 */

/**
 * @typedef {"data" | "declined" | "training" | "unusable" | "unavailable" | "memory" | "crashed" | "internal"} FailureKind
 * @typedef {{kind: FailureKind, message: string, detail: string}} Failure
 * @typedef {{kind: "session", request: SessionRequest} | {kind: "prediction", request: PredictionRequest}} Job
 * @typedef {(Job & {settings: Settings}) | {kind: "cancel"}} ToWorker
 * @typedef {{kind: "progress", progress: Progress}
 *   | {kind: "result", result: unknown}
 *   | {kind: "cancelled"}
 *   | {kind: "failure", failure: Failure}} FromWorker
 */

export {};
