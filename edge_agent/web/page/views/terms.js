/** Who asks, what is sent, what stays and what it takes. It is spread out until the person has agreed. */

import { find, findAs, make } from "../dom.js";
import { size } from "../format.js";

/** @import { TaskSummary } from "../../src/index.js" */
/** @import { Controller } from "../controller.js" */

/** The library and the runtime, which a task's summary leaves out: between their size with WebGPU and without. */
const RUNTIME_BYTES = 4.5e6;

/** @param {string} selector @param {string[]} sentences */
function list(selector, sentences) {
  find(selector).replaceChildren(...sentences.map((sentence) => make("li", {}, sentence)));
}

/** @param {TaskSummary} task @param {string} operator @param {boolean} hasSample */
function draw(task, operator, hasSample) {
  const data = task.takes_photos ? "Your photos and files" : "Your files";
  const risk =
    "But the changes to the model can reveal something of your data, at worst whole examples. " +
    `Take part only if you trust ${operator} with that.`;
  const sample = hasSample ? ", and a sample of data" : "";
  const round = `${size(task.download_bytes)} down and ${size(task.upload_bytes)} up`;
  const learns = `This device learns from data on it, and sends what it learnt to ${location.host}.`;
  find("#asker").textContent = task.name ? `The task is “${task.name}”. ${learns}` : learns;
  list("#sent", task.sends);
  list("#stays", [`${data} stay in this browser.`, risk, ...(task.privacy ? [task.privacy] : [])]);
  list("#takes", [
    `A first download of about ${size(RUNTIME_BYTES + task.first_download_bytes)}${sample}. Then ${round} in each round.`,
    "It trains only while this page is open and on the screen. That uses the battery.",
  ]);
}

/** @param {Controller} controller */
export function showTerms(controller) {
  const terms = findAs(HTMLDetailsElement, "#terms");
  /** @type {{task: TaskSummary | null, hasAgreed: boolean | null}} */
  let shown = { task: null, hasAgreed: null };

  return () => {
    const { task, hasAgreed, operator, membership } = controller;
    terms.hidden = !task || task.lacks.length > 0;
    if (task && task !== shown.task) draw(task, operator, Boolean(membership.offer?.has_sample));
    if (hasAgreed !== shown.hasAgreed) {
      terms.open = !hasAgreed;
      find("#terms summary").hidden = !hasAgreed;
    }
    shown = { task, hasAgreed };
  };
}
