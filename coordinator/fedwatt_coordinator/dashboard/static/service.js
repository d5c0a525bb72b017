// Keeps a service's page up to date, by loading it again and patching in what has changed.
import { find } from "./dom.js";
import { showState, showTrouble } from "./live.js";
import { patch } from "./patch.js";

const MIN_WAIT_MS = 2000;
const MAX_WAIT_MS = 60_000;
const WAIT_PER_WORK = 30; // so a large fleet's page takes the server a small share of its time
const UNREACHABLE = [
  "Not connected",
  "The service does not answer: it may have stopped, or the network is down. The figures are out of date.",
  "Run `fedwatt service` again, or `fedwatt dashboard` to look. This page keeps trying.",
];

let lastTookMs = 0;

/** Load the page again, and return how long to wait before the next time. */
async function refresh() {
  const startedMs = performance.now();
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(MAX_WAIT_MS / 2) });
    const text = await reply.text();
    if (!reply.ok) {
      showTrouble(["The service's folder cannot be read", text, ""], find(".updated").textContent);
      return MIN_WAIT_MS;
    }
    const wanted = new DOMParser().parseFromString(text, "text/html");
    showState(find("#state", wanted));
    patch(find("main"), find("main", wanted));
    const tookMs = performance.now() - startedMs;
    const workMs = Math.min(tookMs, lastTookMs); // so that a single slow answer does not hold the page up
    lastTookMs = tookMs;
    return Math.min(Math.max(MIN_WAIT_MS, WAIT_PER_WORK * workMs), MAX_WAIT_MS);
  } catch {
    showTrouble(UNREACHABLE, find(".updated").textContent);
    return MIN_WAIT_MS;
  }
}

async function keepRefreshing() {
  setTimeout(keepRefreshing, document.hidden ? MIN_WAIT_MS : await refresh());
}

setTimeout(keepRefreshing, MIN_WAIT_MS);
