/** The heading, the messages that stand in for a task, and the buttons that start, pause and leave. */

import { find, findAs, setText } from "../dom.js";
import { attempt, confirmThen, showMessage } from "./dialogs.js";

/** @import { Controller } from "../controller.js" */

const ERASED = "Everything that this page had stored on this device is erased.";
/** Plain words for the capabilities that browsers lack. @type {Record<string, string | undefined>} */
const LACKED = { "bundle.table": "reading tables", "privacy.masking": "masking updates", planning: "green schedules" };

/** Name the model of a task, given the one that was last agreed to. @param {Controller["task"]} task @param {Controller["task"]} agreed */
function modelInWords(task, agreed) {
  if (!agreed) return "a model";
  return task?.name && task.name === agreed.name ? "its model further" : "a new model";
}

/** Return the heading, and why nothing can start, if so. @param {Controller} controller */
function situation({ membership, task, operator, departure, busyWith, hasAgreed, choices }) {
  if (busyWith === "leaving") return ["Leaving…", "Erasing everything."];
  if (membership.refusal) return ["This device cannot take part", membership.refusal];
  if (!membership.hasJoined && !membership.link) {
    if (departure === "told") return ["You have left", ERASED];
    const untold = "The server could not be reached, so it still lists this device, but gets nothing more from it.";
    if (departure === "untold") return ["You have left", `${ERASED} ${untold}`];
    return ["Help train a model", "To take part, open the link or scan the QR code that you were given."];
  }
  if (!task && membership.isOffline) {
    return ["No connection", "The server cannot be reached. Check the connection. This page keeps trying."];
  }
  const asks = `${operator} asks you to help train ${modelInWords(task, membership.hasJoined ? choices.agreed : null)}`;
  if (!task) return [asks, "There is no task yet. Keep this page open: it shows the task as soon as there is one."];
  if (task.lacks.length) {
    const advice = `Tell ${operator} that browsers lack: ${task.lacks.map((name) => LACKED[name] ?? name).join(", ")}.`;
    return [asks, `A browser cannot train this task, so there is nothing for you to do. ${advice}`];
  }
  return [hasAgreed ? `You are helping ${operator} train a model` : asks, ""];
}

/** @param {Controller} controller */
export function showFrame(controller) {
  const { membership, data } = controller;
  const [start, pause, leave] = [findAs(HTMLButtonElement, "#start"), find("#pause"), find("#leave")];

  start.addEventListener("click", async () => {
    const hadAgreed = controller.hasAgreed;
    await attempt(() => controller.start());
    if (!pause.hidden) pause.focus();
    if (!hadAgreed) scrollTo(0, 0);
  });
  pause.addEventListener("click", async () => {
    await attempt(() => controller.pause());
    start.focus();
  });
  leave.addEventListener("click", () => {
    const kept = "What was already learnt stays in the shared model. To come back, you may need a new link.";
    const erased =
      "This erases all that this page keeps, including photos taken on it. Your originals are not touched.";
    const detail = membership.identity ? `${erased} ${kept}` : erased;
    confirmThen({ question: "Leave and erase everything?", detail, yes: "Leave" }, async () => {
      await controller.leave();
      find("h1").focus();
    });
  });
  find("#message button").addEventListener("click", () => showMessage(""));

  let shownTask = controller.task;
  return () => {
    if (controller.task?.run !== shownTask?.run) showMessage(""); // it was about the earlier task's data
    shownTask = controller.task;
    const [heading, obstacle] = situation(controller);
    const isOn = controller.hasAgreed && !controller.choices.isPaused;
    const isOffered = !membership.refusal && (membership.hasJoined || membership.link !== null);
    setText(find("h1"), heading);
    setText(find("#notice-text"), obstacle);
    find("#notice").hidden = !obstacle;
    find("#app").hidden = controller.busyWith === "leaving";
    const spare = `This browser has already joined as “${membership.identity?.name}”, so the new link was not used.`;
    setText(find("#remark"), membership.hasSpareLink && membership.hasJoined ? spare : "");
    start.hidden = !isOffered || isOn || controller.hasFinished;
    start.disabled = Boolean(obstacle || controller.busyWith);
    pause.hidden = !isOn || controller.hasFinished;
    leave.hidden = !membership.identity && data.isEmpty;
  };
}
