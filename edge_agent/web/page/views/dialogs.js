/** Tells the person of a problem, and asks before anything is erased. */

import { find, findAs } from "../dom.js";
import { explain } from "../problems.js";

/** @param {string} text Nothing closes the message. */
export function showMessage(text) {
  find("#message").hidden = !text;
  find("#message p").textContent = text;
}

/** Do what the person asked for, and say why if it fails. @param {() => Promise<unknown>} action */
export async function attempt(action) {
  showMessage("");
  try {
    await action();
  } catch (error) {
    showMessage(explain(error));
  }
}

/**
 * Ask a question, and attempt the action if the person confirms it.
 * @param {{question: string, detail: Node | string, yes: string}} words
 * @param {() => Promise<unknown>} action
 */
export function confirmThen({ question, detail, yes }, action) {
  const dialog = findAs(HTMLDialogElement, "#confirm");
  find("#question").textContent = question;
  find("#consequence").replaceChildren(detail);
  find("#confirm [value=yes]").textContent = yes;
  dialog.returnValue = "no";
  dialog.onclose = () => {
    find("#consequence").replaceChildren();
    if (dialog.returnValue === "yes") attempt(action);
  };
  dialog.showModal();
}
