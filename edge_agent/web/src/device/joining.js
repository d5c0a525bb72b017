/**
 * Joining a fleet by a link, and leaving it, through the gateway's API.
 *
 * The browser makes its own password, and stores it before it spends the link's code. The gateway answers the same pair
 * again, so a lost answer or a reload costs nothing.
 *
 * @import { Column, Labels } from "../manifest.js"
 * @import { Identity } from "../protocol/link.js"
 * @typedef {{password: string, identity: Identity | null, joined_unix_s: number}} Membership
 *
 * @typedef {object} TaskSummary
 * @property {string} run
 * @property {string | null} name The task's name in a service, which its repeats share.
 * @property {string[] | null} class_names
 * @property {boolean} takes_photos
 * @property {Column[]} arrays The model's inputs, then its target.
 * @property {Labels | null} labels
 * @property {number} holdout The share of its rows that a device scores instead of training on.
 * @property {number} first_download_bytes
 * @property {number} download_bytes
 * @property {number} upload_bytes
 * @property {string[]} sends What leaves the device, in sentences.
 * @property {string | null} privacy
 * @property {string[]} lacks What a browser lacks for this task.
 *
 * @typedef {object} Preview
 * @property {string} operator
 * @property {string} fleet
 * @property {string | null} name The device's name, or null for an invitation.
 * @property {boolean} has_sample
 * @property {TaskSummary | null} task The first of `tasks`, or null while there is none.
 * @property {TaskSummary[]} tasks Those that are served to this browser, in the order in which it would be called.
 */

import { randomHex } from "../protocol/blobs.js";
import { checkIdentity, INSECURE } from "../settings.js";
import { State } from "./state.js";
import { Store } from "./store.js";

const MEMBERSHIPS = "fedwatt"; // the name of their database, and of the lock on it
const ANSWER_S = 20;
const SAMPLE_S = 600;
const OFFLINE = "The server cannot be reached. Check the connection, and try again.";
const NO_STORAGE = "The browser's storage is full or blocked. Free some space or allow site data, and try again.";

/** The gateway refused a request, or could not be asked. `message` is for the person, and `reason` for programs. */
export class JoinError extends Error {
  name = "JoinError";

  /** @param {string} reason @param {string} message */
  constructor(reason, message) {
    super(message);
    this.reason = reason;
  }
}

/**
 * Return who asks, and for what. It spends nothing.
 *
 * @param {string | Identity} linkOrIdentity @returns {Promise<Preview>}
 */
export async function preview(linkOrIdentity) {
  if (typeof linkOrIdentity !== "string") return jsonOf(await askAs(linkOrIdentity, "preview"));
  const { address, code, key } = parseLink(linkOrIdentity);
  const known = await withMemberships((store) => read(store, key));
  if (known?.identity) return preview(known.identity);
  return jsonOf(await ask(address, "preview", { code, password: known?.password }));
}

/** Spend a link, and store the identity that it gives. The same link gives that identity again. @param {string} link */
export async function join(link) {
  const { address, code, key } = parseLink(link);
  return withMemberships(async (store) => {
    const known = await read(store, key);
    if (known?.identity) return known.identity;
    const password = known?.password ?? randomHex(24);
    await write(store, key, password, null);
    const member = await jsonOf(await ask(address, "join", { code, password }));
    const identity = checkIdentity({ ...member, password, broker: `${address.replace(/^http/, "ws")}mqtt` });
    await write(store, key, password, identity);
    return identity;
  });
}

/** Return the identities that this site has stored in this browser, the newest first. */
export async function joined() {
  const memberships = [...(await withMemberships(readAll)).values()];
  return memberships.sort((one, other) => other.joined_unix_s - one.joined_unix_s).flatMap((one) => one.identity ?? []);
}

/** Return this member's share of the demo's sample, as an .npz file. @param {Identity} identity */
export async function sample(identity) {
  return ask(addressOf(identity), "sample", loginOf(identity), SAMPLE_S);
}

/**
 * Have the gateway revoke an identity, and then `forget` it. If the gateway is away, all is kept.
 *
 * @param {Identity} identity
 */
export async function leave(identity) {
  try {
    await askAs(identity, "leave");
  } catch (error) {
    if (!(error instanceof JoinError && ["revoked", "unknown"].includes(error.reason))) throw error;
  }
  await forget(identity);
}

/** Erase an identity and all that its agent has stored, without telling the gateway. @param {Identity} identity */
export async function forget(identity) {
  await withMemberships(async (store) => {
    await State.erase(identity);
    for (const [key, { password }] of await readAll(store)) {
      if (password === identity.password && !(await store.delete(key))) throw new JoinError("storage", NO_STORAGE);
    }
  });
}

/** Return the gateway's address, ending in a slash, the code, and the key of its membership. @param {string} link */
function parseLink(link) {
  const malformed = new JoinError("malformed", "This link is incomplete. Copy all of it, with the code after the #.");
  let url;
  let code;
  try {
    url = new URL(link);
    code = decodeURIComponent(url.hash).replace(/[^a-z0-9]/gi, ""); // as the gateway reads it
  } catch {
    throw malformed;
  }
  if (!code || !["https:", "http:"].includes(url.protocol)) throw malformed;
  const address = `${url.origin}${url.pathname.replace(/\/(index\.html)?$/, "")}/`;
  return { address, code, key: `${address}#${code.toLowerCase()}#` };
}

/** @param {Identity} identity */
function addressOf({ broker }) {
  return new URL(".", broker.replace(/^ws/, "http")).href;
}

/** @param {Identity} identity */
function loginOf({ user, password }) {
  return { user, password };
}

/** @param {Identity} identity @param {string} endpoint */
function askAs(identity, endpoint) {
  return ask(addressOf(identity), endpoint, loginOf(identity));
}

/**
 * Post to the gateway's API, and return the body of its answer.
 *
 * @param {string} address @param {string} endpoint @param {object} request
 */
async function ask(address, endpoint, request, timeout_s = ANSWER_S) {
  let response;
  let body;
  try {
    response = await fetch(`${address}api/${endpoint}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(request),
      redirect: "error", // the password is for this address alone
      signal: AbortSignal.timeout(timeout_s * 1000),
    });
    body = await response.blob();
  } catch {
    throw new JoinError("offline", OFFLINE);
  }
  if (response.ok) return body;
  const { reason, message } = await jsonOf(body);
  if (typeof reason !== "string" || typeof message !== "string") throw new JoinError("offline", OFFLINE);
  throw new JoinError(reason, message);
}

/**
 * Parse an answer. One that is not JSON came from a proxy or a Wi-Fi portal, and not the gateway.
 *
 * @param {Blob} body
 */
async function jsonOf(body) {
  try {
    return { ...JSON.parse(await body.text()) };
  } catch {
    throw new JoinError("offline", OFFLINE);
  }
}

/**
 * Use the stored memberships, in one tab at a time, so that two cannot spend one link with different passwords.
 *
 * @template T
 * @param {(store: Store) => Promise<T>} use @returns {Promise<T>}
 */
async function withMemberships(use) {
  if (!isSecureContext) throw new JoinError("insecure", INSECURE);
  const store = new Store(MEMBERSHIPS);
  try {
    return await navigator.locks.request(MEMBERSHIPS, () => use(store));
  } catch (error) {
    throw error instanceof DOMException ? new JoinError("storage", NO_STORAGE) : error;
  } finally {
    await store.close();
  }
}

/** @param {Store} store @param {string} key */
async function read(store, key) {
  return /** @type {Membership | undefined} */ (await store.get(key));
}

/** @param {Store} store */
async function readAll(store) {
  /** @type {Map<string, Membership>} */
  const memberships = new Map();
  for (const key of await store.keys("")) memberships.set(key, /** @type {Membership} */ (await store.get(key)));
  return memberships;
}

/** @param {Store} store @param {string} key @param {string} password @param {Identity | null} identity */
async function write(store, key, password, identity) {
  const isSaved = await store.put(key, { password, identity, joined_unix_s: Date.now() / 1000 }, "strict");
  if (!isSaved) throw new JoinError("storage", NO_STORAGE);
}
