/**
 * Lets one tab at a time use the stored data. The tab that was opened last takes over, as a phone opens a new
 * tab for each scan of a QR code and the person may not find the old one.
 */

import { HOME } from "./link.js";

/**
 * Take over once this tab is on the screen. `onLost` is called when a later tab does the same.
 * @param {() => void} onLost
 */
export async function takeOver(onLost) {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
  await new Promise((resolve, reject) => {
    const holdForever = () => new Promise(() => resolve(undefined));
    navigator.locks.request(`fedwatt-page ${HOME.pathname}`, { steal: true }, holdForever).catch((error) => {
      if (error.name === "AbortError") onLost();
      else reject(error);
    });
  });
}
