/**
 * An agent's options, their defaults and their checks.
 *
 * @import { Examples } from "./data/types.js"
 * @import { Condition } from "./device/conditions.js"
 * @import { Manifest } from "./manifest.js"
 * @import { Identity } from "./protocol/link.js"
 *
 * @typedef {object} AgentOptions
 * @property {Identity} identity From `join`.
 * @property {(manifest: Manifest) => Examples | Promise<Examples>} examples Called for each session.
 * @property {string | URL} runtimeUrl The folder that serves ONNX Runtime's files.
 * @property {number} [minRows] The fewest distinct rows on which an update or a score may rest.
 * @property {number} [threads] By default half of the cores, up to 4. It is 1 without cross-origin isolation.
 * @property {number | null} [memoryBytes] The most that a session may take. The default depends on the device.
 * @property {{model?: string, country?: string}} [device] For pricing, in place of what the browser tells.
 * @property {readonly Condition[]} [require] The training conditions, by default all.
 * @property {(run: string) => boolean | Promise<boolean>} [approves] Asked before the first session of each run.
 * @property {() => string | null} [prefers] Asked at each start: which of a service's runs to work for.
 *
 * @typedef {Required<Omit<AgentOptions, "approves" | "prefers" | "runtimeUrl">>
 *   & Pick<AgentOptions, "approves" | "prefers"> & {runtimeUrl: string}} Settings
 */

import { DEFAULT_MIN_ROWS } from "./data/index.js";
import { CONDITIONS } from "./device/conditions.js";
import { DEFAULT_DATASET } from "./protocol/messages.js";
import * as is from "./protocol/schema.js";
import { threadCount } from "./runtime/threads.js";

export const INSECURE = "This page must be opened over HTTPS, as browsers allow training only on a secure page.";

const parseIdentity = is.object({
  name: is.name,
  fleet: is.name,
  broker: is.matching(/^wss?:\/\/\S+$/, "a wss:// URL"),
  user: is.string,
  password: is.string,
  dataset: is.orElse(is.name, DEFAULT_DATASET),
  tags: is.orElse(is.listOf(is.name), []),
});
const parseConditions = is.listOf(is.oneOf(...CONDITIONS));
const parseValues = is.object({
  minRows: is.orElse(is.wholeBetween(1, 2 ** 53), DEFAULT_MIN_ROWS),
  threads: is.optional(is.wholeBetween(1, 1024)),
  memoryBytes: is.optional(is.positiveUpTo(2 ** 53)),
  require: is.orElse(parseConditions, CONDITIONS),
  device: is.orElse(
    is.object({
      model: is.optional(is.string),
      country: is.optional(is.matching(/^\s*[A-Za-z]{2}\s*$/, 'two letters, such as "FR"')),
    }),
    {},
  ),
});
const KEYS = [
  "identity",
  "examples",
  "runtimeUrl",
  "minRows",
  "threads",
  "memoryBytes",
  "device",
  "require",
  "approves",
  "prefers",
];

/**
 * Check the options, and fill in the defaults. Throw a `TypeError` that names any mistake.
 *
 * @param {AgentOptions} options @returns {Settings}
 */
export function settingsOf(options) {
  if (!isSecureContext) throw new Error(INSECURE);
  const { minRows, threads, memoryBytes, require, device } = checked("Agent's options", parseValues, options);
  const { examples, approves, prefers, runtimeUrl } = options;
  const unknown = Object.keys(options).find((key) => !KEYS.includes(key));
  if (unknown) throw new TypeError(`Agent has no option "${unknown}"; it has ${KEYS.join(", ")}`);
  if (typeof examples !== "function") throw new TypeError("examples must be a function that returns the examples");
  if (approves !== undefined && typeof approves !== "function") throw new TypeError("approves must be a function");
  if (prefers !== undefined && typeof prefers !== "function") throw new TypeError("prefers must be a function");
  if (typeof runtimeUrl !== "string" && !(runtimeUrl instanceof URL)) {
    throw new TypeError("runtimeUrl must be the URL of the folder that serves ONNX Runtime's files");
  }
  const folder = new URL(String(runtimeUrl).replace(/\/?$/, "/"), document.baseURI).href;
  return {
    identity: checkIdentity(options.identity),
    examples,
    approves,
    prefers,
    runtimeUrl: folder,
    minRows,
    threads: threadCount(threads ?? undefined, folder),
    memoryBytes,
    require,
    device: { model: device.model ?? undefined, country: device.country?.trim().toUpperCase() },
  };
}

/** @param {unknown} identity @returns {Identity} */
export function checkIdentity(identity) {
  return checked("identity", parseIdentity, identity);
}

/** @param {unknown} conditions @returns {readonly Condition[]} */
export function checkConditions(conditions) {
  return checked("require", parseConditions, conditions);
}

/** @template T @param {string} what @param {is.Parser<T>} parse @param {unknown} value */
function checked(what, parse, value) {
  try {
    return parse(value);
  } catch (error) {
    throw error instanceof is.SchemaError ? new TypeError(`${what}: ${error.message}`) : error;
  }
}
