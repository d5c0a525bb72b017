/** What a test's page does with the library. tests/support/tab.py calls it. */

import { Agent } from "../../src/index.js";

/** Make `agent` for an identity, with the examples in the .npz file at `tab.url`. `tab.seen` lists each status. */
export async function create({ url, isHeld = false, approved, ...options }) {
  const tab = { url, approved, seen: [], answers: [], release: () => {} };
  // While it is held, a session stays in its compute phase.
  const held = isHeld && new Promise((resolve) => Object.assign(tab, { release: resolve }));
  tab.examples = async () => ({ npz: await (await fetch(tab.url)).blob() });
  const examples = async () => {
    await held;
    return tab.examples();
  };
  // While `tab.approved` is "later", each question waits for its function in `tab.answers` to be called.
  const answer = () => (tab.approved === "later" ? new Promise((resolve) => tab.answers.push(resolve)) : tab.approved);
  const approves = approved === undefined ? undefined : answer;
  const agent = new Agent({ examples, approves, runtimeUrl: "/vendor", require: [], ...options });
  agent.addEventListener("change", () => tab.seen.push(agent.status));
  Object.assign(globalThis, { agent, tab });
}
