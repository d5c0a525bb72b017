/** What the device is doing, what that has cost, and the switches for its training conditions. */

import { find, findAs, setText } from "../dom.js";
import { counted, energy, mass } from "../format.js";
import { attempt } from "./dialogs.js";

/** @import { Controller } from "../controller.js" */
/** @typedef {{title: string, reason: string, tone: "" | "good" | "warning"}} Headline */

const CONDITIONS = /** @type {const} */ (["charging", "unmetered"]);
const PHASES = {
  download: "Downloading the latest model.",
  compute: "Learning from the data on this device.",
  upload: "Sending what it learnt.",
};

/** @param {string} title @param {string} reason @returns {Headline} */
const held = (title, reason) => ({ title, reason, tone: "warning" });

/** Return why there is not enough data to train on. @param {Controller} controller */
function lackOfData({ data, membership, sampleProblem }) {
  if (sampleProblem) return held("Waiting for the sample", sampleProblem);
  if (membership.offer?.has_sample) return held("Getting ready", "Downloading a sample of data.");
  const needed = data.classes.size ? `Add ${counted(data.shortfall, "more photo")}` : "Choose a file";
  return held("Waiting for your data", `${needed} below. Training then starts by itself.`);
}

/** @param {Controller} controller @returns {Headline} */
function headline(controller) {
  const { agent, choices, data, wakeLock } = controller;
  if (controller.hasFinished) return { title: "Finished", reason: "Thank you. The model is trained.", tone: "good" };
  if (choices.isPaused) return { title: "Paused", reason: "Nothing is trained while it is paused.", tone: "" };
  if (!data.source) return lackOfData(controller);
  if (!agent) return held("Getting ready", "");

  const { state, cause, reason, phase } = agent.status;
  const keepOpen = wakeLock.isRefused ? "Keep this page open and the screen on." : "Keep this page open.";
  if (state === "working" && phase && controller.isServing) {
    return { title: "Training", reason: `${PHASES[phase]} ${keepOpen}`, tone: "good" };
  }
  if (cause === "offline") return held("No connection", "Nothing is lost. Training goes on when the server is back.");
  if (state === "connecting" || state === "stopped") return { title: "Connecting", reason: keepOpen, tone: "" };
  if (!controller.isServing) {
    return { title: "No task is running", reason: "Training goes on here if the task does.", tone: "" };
  }
  if (state === "finished") return { title: "Connecting", reason: keepOpen, tone: "" }; // that was an earlier run
  if (state === "waiting")
    return { title: "Training", reason: `Waiting for the next round. ${keepOpen}`, tone: "good" };
  if (cause === "battery") return held("Waiting for a charger", "Plug the device in, or turn off the switch below.");
  if (cause === "metered")
    return held("Waiting for Wi-Fi", "Use Wi-Fi without data saving, or turn off the switch below.");
  return held("Not training", reason);
}

/** Return which conditions this browser tells a page about. */
function toldConditions() {
  const { connection } = /** @type {{connection?: {type?: string, saveData?: boolean}}} */ (navigator);
  return { charging: "getBattery" in navigator, unmetered: Boolean(connection?.type || connection?.saveData) };
}

/** @param {Controller} controller */
export function showProgress(controller) {
  const bar = findAs(HTMLProgressElement, "#phase");
  const switchOf = (/** @type {string} */ condition) => findAs(HTMLInputElement, `#${condition} input`);
  for (const condition of CONDITIONS) {
    switchOf(condition).addEventListener("change", () => {
      attempt(() => controller.require(CONDITIONS.filter((each) => switchOf(each).checked)));
    });
  }

  return () => {
    const { agent, choices, hasAgreed, hasFinished } = controller;
    find("#progress").hidden = !hasAgreed;
    if (!hasAgreed || !agent) return;
    const { title, reason, tone } = headline(controller);
    const { progress, sessions, energy_j, co2e_g, is_imputed, notes } = agent.status;
    setText(find("#state"), title);
    find("#state").className = tone;
    setText(find("#reason"), reason);
    bar.value = hasFinished ? 1 : (progress ?? 0);
    setText(find("#rounds"), sessions.toLocaleString("en-US"));
    setText(find("#energy"), energy(energy_j));
    setText(find("#co2e"), mass(co2e_g));
    const basis = is_imputed ? "Imputed from typical devices, as this one's own figures are unknown." : "An estimate.";
    setText(find("#basis"), `${basis} The lit screen is counted, as a typical one, while this page keeps it on.`);
    setText(find("#notes"), notes.join(" "));
    const told = toldConditions();
    const untold = [told.charging ? [] : "is charging", told.unmetered ? [] : "is on Wi-Fi"].flat().join(" or ");
    for (const condition of CONDITIONS) {
      find(`#${condition}`).hidden = hasFinished || !told[condition];
      switchOf(condition).checked = choices.require.includes(condition);
    }
    const regardless = `This browser does not tell whether the device ${untold}, so it trains either way.`;
    setText(find("#untold"), untold && !hasFinished ? regardless : "");
  };
}
