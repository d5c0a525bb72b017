/** Starts the phone's page. `controller.js` has its theory of operation. */

import { Controller } from "./controller.js";
import { find } from "./dom.js";
import { takeLink } from "./link.js";
import { explain } from "./problems.js";
import { takeOver } from "./tab.js";
import { showData } from "./views/data.js";
import { attempt } from "./views/dialogs.js";
import { showFrame } from "./views/frame.js";
import { showPhotos } from "./views/photos.js";
import { showProgress } from "./views/progress.js";
import { showTerms } from "./views/terms.js";
import { showTrial } from "./views/trial.js";

/** Show a message in place of the whole page. @param {string} text */
function showOnly(text) {
  find("#app").hidden = true;
  find("#notice").hidden = false;
  find("#notice-text").textContent = text;
  document.querySelector("dialog")?.close();
}

/**
 * Load the page again if a session has failed and the server no longer has this page's files. After an upgrade they are
 * at other URLs, so the worker could never start.
 *
 * @param {Controller} controller
 */
function reloadAfterUpgrade(controller) {
  let hadFailed = false;
  controller.addEventListener("change", async () => {
    const hasFailed = controller.agent?.status.cause === "unsuitable" && !controller.data.activity;
    const isNews = hasFailed && !hadFailed;
    hadFailed = hasFailed;
    if (!isNews) return;
    const answer = await fetch(import.meta.url, { method: "HEAD", cache: "no-store" }).catch(() => null);
    if (answer?.status === 404) location.reload();
  });
}

async function main() {
  takeLink(); // before any waiting, so that the code leaves the address bar at once
  const controller = new Controller(new URL(document.body.dataset.runtimeUrl ?? "", location.href).href);
  for (const show of [showFrame, showTerms, showProgress, showData, showPhotos, showTrial]) {
    controller.addEventListener("change", show(controller));
  }

  reloadAfterUpgrade(controller);

  let isReplaced = false;
  find("#use-this-tab").addEventListener("click", () => location.reload());
  addEventListener("hashchange", () => (isReplaced ? location.reload() : attempt(() => controller.openLink())));
  // A page that comes back from the browser's history has missed what other tabs did meanwhile.
  addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
  await takeOver(() => {
    isReplaced = true;
    controller.close();
    showOnly("This page is now open in another tab, and goes on there.");
    find("#use-this-tab").hidden = false;
  });
  await controller.open();
}

if (!document.body.dataset.isRefused) main().catch((error) => showOnly(explain(error)));
