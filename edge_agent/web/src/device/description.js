/**
 * What a browser can tell the coordinator about its device, so that its sessions can be priced.
 *
 * @import { Device } from "../protocol/types.js"
 * @typedef {{getHighEntropyValues(hints: string[]): Promise<{model?: string}>}} UserAgentData
 * @typedef {{userAgentData?: UserAgentData, deviceMemory?: number}} Hints What only some browsers have.
 */

import { asText } from "../protocol/schema.js";

/** What a computer's user agent contains, and the name of its system. */
const SYSTEMS = [
  ["Windows", "Windows"],
  ["Macintosh", "macOS"],
  ["CrOS", "ChromeOS"],
  ["Linux", "Linux"],
];

/**
 * @param {{model?: string, country?: string}} given What the site knows better than the browser.
 * @param {number} threads
 * @returns {Promise<Device>}
 */
export async function describe(given, threads) {
  const { deviceMemory = 0 } = /** @type {Hints} */ (navigator);
  return {
    model: asText(given.model ?? (await modelName())),
    country: given.country ?? null,
    threads,
    memory_bytes: Math.round(deviceMemory * 2 ** 30),
    time_zone: Intl.DateTimeFormat().resolvedOptions().timeZone,
  };
}

/** Return the model's name, such as "Pixel 7" or "macOS desktop". It is "" for a phone or tablet that hides it. */
async function modelName() {
  const { userAgentData } = /** @type {Hints} */ (navigator);
  const { userAgent, maxTouchPoints } = navigator;
  const isIpad = userAgent.includes("Macintosh") && maxTouchPoints > 1; // Safari on an iPad says that it is a Mac
  if (!isIpad && !/Android|iPhone|iPad|Mobile/.test(userAgent)) {
    // The coordinator prices any name that ends like this as a computer, and any other as a phone.
    return `${SYSTEMS.find(([sign]) => userAgent.includes(sign))?.[1] ?? "Unknown"} desktop`;
  }
  const hints = await userAgentData?.getHighEntropyValues(["model"]).catch(() => undefined);
  return hints?.model ?? "";
}
