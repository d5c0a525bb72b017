/**
 * fedwatt-web: a fedwatt agent that trains in the browser. `docs/how-to/embed-in-a-site.md` is the guide.
 *
 * @typedef {import("./settings.js").AgentOptions} AgentOptions
 * @typedef {import("./data/types.js").Examples} Examples
 * @typedef {import("./protocol/link.js").Identity} Identity
 * @typedef {import("./manifest.js").Manifest} Manifest
 * @typedef {import("./arrays.js").NdArray} NdArray
 * @typedef {import("./device/joining.js").Preview} Preview
 * @typedef {import("./device/status.js").Status} Status
 * @typedef {import("./device/joining.js").TaskSummary} TaskSummary
 */

export { Agent } from "./agent.js";
export { DEFAULT_MIN_ROWS } from "./data/index.js";
export { checkNpz, pickRows } from "./data/npz/check.js";
export { shrinkPhoto } from "./data/photos/shrink.js";
export { forget, JoinError, join, joined, leave, preview, sample } from "./device/joining.js";
