// Asks the server for update after update, and says so in the bar at the top when none comes.
import { deselect, find, make, parse } from "./dom.js";
import { patch } from "./patch.js";

const STALLED_MS = 6000; // without a byte; the server answers after a second
const RETRY_MS = 2000;
const TROUBLES = {
  stalled: [
    "No answer",
    "The connection has stalled, or the coordinator is frozen. The figures are out of date.",
    "Check the network or tunnel, and the coordinator's process. This page keeps trying.",
  ],
  unreachable: [
    "Not connected",
    "The server cannot be reached: it may have been killed or have ended, or the network is down. The figures are out of date.",
    "Run `fedwatt serve` or `service` again to resume, or `fedwatt dashboard` to look. This page keeps trying.",
  ],
};

/**
 * Fetch an update, and return null if the server has no more. It fails with an AbortError if the reply stalls.
 * @param {URLSearchParams} query
 * @returns {Promise<Update | null>}
 */
async function fetchUpdate(query) {
  const abort = new AbortController();
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  let timer;
  const restartTimer = () => {
    clearTimeout(timer);
    timer = setTimeout(() => abort.abort(), STALLED_MS);
  };
  restartTimer();
  try {
    const reply = await fetch(`update?${query}`, { signal: abort.signal });
    if (reply.status === 204) return null;
    if (!reply.ok || !reply.body) throw new Error(reply.statusText);
    // A large update on a slow link is not a stall, so each piece of it restarts the timer.
    const watched = new TransformStream({
      transform(piece, out) {
        restartTimer();
        out.enqueue(piece);
      },
    });
    return await new Response(reply.body.pipeThrough(watched)).json();
  } catch (error) {
    throw abort.signal.aborted ? abort.signal.reason : error;
  } finally {
    clearTimeout(timer);
  }
}

/**
 * Show the bar at the top. A new state replaces even selected text, as the old words would be untrue.
 * @param {HTMLElement} wanted
 */
export function showState(wanted) {
  const bar = find("#state");
  if (find("strong", bar).textContent !== find("strong", wanted).textContent) deselect(bar);
  patch(bar, wanted);
}

/**
 * Show a bar of our own, with the time of the last update.
 * @param {string[]} words The title, the cause and the remedy.
 * @param {string} updated
 */
export function showTrouble([title, cause, remedy], updated) {
  const spans = [make("span", { class: "cause" }, cause), " ", make("span", { class: "remedy" }, remedy)];
  const text = make("p", {}, make("strong", { role: "status" }, title), " ", ...spans);
  const bar = make("div", { class: "state problem" }, text, make("p", { class: "updated" }, updated));
  showState(make("header", {}, bar));
}

/**
 * Follow the run for as long as the page is open, even through a restart of the server.
 * If its address comes to serve another run, load that run's page.
 * @param {Update} first The update that came with the page.
 * @param {(update: Update) => void} takeIn
 */
export async function follow(first, takeIn) {
  const page = Math.random().toString(36).slice(2);
  let last = first;
  for (;;) {
    const query = new URLSearchParams({ page, server: last.server ?? "", number: String(last.number) });
    const update = await fetchUpdate(query).catch((error) => {
      // A run that was over needs no server, and what the page says of it is still true.
      if (!last.isOver)
        showTrouble(
          error.name === "AbortError" ? TROUBLES.stalled : TROUBLES.unreachable,
          find(".updated").textContent,
        );
      return null;
    });
    if (update && update.run !== first.run) return location.reload();
    if (update) {
      last = update;
      showState(parse(update.state ?? ""));
      takeIn(update);
    } else {
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}
