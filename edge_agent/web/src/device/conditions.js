/**
 * The training conditions that a page can see. One that the browser does not tell counts as holding.
 *
 * @import { Obstacles } from "../protocol/events.js"
 * @typedef {"charging" | "unmetered"} Condition
 * @typedef {"storage" | "hidden" | "battery" | "metered"} Blocker
 * @typedef {EventTarget & {charging: boolean}} Battery
 * @typedef {EventTarget & {type?: string, saveData?: boolean}} Connection
 * @typedef {{getBattery?: () => Promise<Battery>, connection?: Connection}} Sensors What only some browsers have.
 */

/** @type {readonly Condition[]} */
export const CONDITIONS = Object.freeze(["charging", "unmetered"]);

/**
 * What the coordinator is told of each blocker, and the work that it stops. A finished delta needs neither the CPU nor
 * storage, so it is sent from a hidden page too. That lets it survive a reload, which hides the page first.
 *
 * @type {Record<Blocker, {idle: string, stops: (keyof Obstacles)[]}>}
 */
const BLOCKERS = {
  storage: { idle: "its storage is full", stops: ["training", "delivery"] },
  hidden: { idle: "its page is hidden", stops: ["training"] },
  battery: { idle: "on battery", stops: ["training", "upload"] },
  metered: { idle: "on a metered network", stops: ["training", "upload", "delivery"] },
};

/** @param {Blocker[]} blockers @returns {Obstacles} */
export function obstaclesOf(blockers) {
  const obstacleTo = (/** @type {keyof Obstacles} */ work) =>
    blockers.map((blocker) => BLOCKERS[blocker]).find(({ stops }) => stops.includes(work))?.idle ?? "";
  return { training: obstacleTo("training"), upload: obstacleTo("upload"), delivery: obstacleTo("delivery") };
}

export class Conditions {
  #battery;
  #connection = /** @type {Sensors} */ (navigator).connection;

  /** @param {Battery | undefined} battery */
  constructor(battery) {
    this.#battery = battery;
  }

  static async open() {
    const sensors = /** @type {Sensors} */ (navigator);
    return new Conditions(await sensors.getBattery?.().catch(() => undefined)); // a frame may lack the permission
  }

  /** Call `onChange` whenever a condition may have changed. @param {() => void} onChange @param {AbortSignal} signal */
  watch(onChange, signal) {
    document.addEventListener("visibilitychange", onChange, { signal });
    this.#battery?.addEventListener("chargingchange", onChange, { signal });
    this.#connection?.addEventListener("change", onChange, { signal });
  }

  /** Return what blocks training now. @param {readonly Condition[]} required */
  blockers(required) {
    const isMetered = this.#connection?.saveData || ["cellular", "bluetooth"].includes(this.#connection?.type ?? "");
    /** @type {Blocker[]} */
    const blockers = [];
    if (document.visibilityState === "hidden") blockers.push("hidden");
    if (required.includes("charging") && this.#battery?.charging === false) blockers.push("battery");
    if (required.includes("unmetered") && isMetered) blockers.push("metered");
    return blockers;
  }
}
