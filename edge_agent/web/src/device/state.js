/**
 * All that the browser stores for one identity, and two locks on it.
 *
 * The agent that serves holds the first lock, so that only one tab changes the state. Every started agent shares the
 * second, whether it serves or waits. Erasing takes that one away from them, which stops them all.
 *
 * @import { Identity } from "../protocol/link.js"
 * @import { StoredJournal } from "../protocol/journal.js"
 */

import { EMPTY_JOURNAL } from "../protocol/journal.js";
import { FileCache } from "./files.js";
import { Models } from "./models.js";
import { Store } from "./store.js";
import { Tensors } from "./tensors.js";

export class State {
  /** @type {StoredJournal} */
  journal = EMPTY_JOURNAL;

  /** @param {Store} store */
  constructor(store) {
    this.store = store;
    this.files = new FileCache(store);
    this.tensors = new Tensors(store);
    this.models = new Models(store, this.files, this.tensors);
  }

  /** Read an identity's state. Throw if the browser allows no storage. @param {Identity} identity */
  static async open(identity) {
    const state = new State(new Store(nameOf(identity)));
    try {
      state.journal = /** @type {StoredJournal | undefined} */ (await state.store.get("journal")) ?? EMPTY_JOURNAL;
      await state.models.load();
    } catch (error) {
      await state.store.close();
      throw error;
    }
    return state;
  }

  /** Delete an identity's state, and stop its agents, in whichever tab. @param {Identity} identity */
  static async erase(identity) {
    await navigator.locks.request(sharedLockOf(identity), { steal: true }, () => Store.erase(nameOf(identity)));
  }

  /** Store the journal, and return whether it is on disk. @param {StoredJournal} journal */
  save(journal) {
    this.journal = journal;
    return this.store.put("journal", journal);
  }
}

/**
 * Wait until no other tab has this identity, and keep it until `work` ends. `stopper` gives up the wait, and is itself
 * aborted if the state is erased.
 *
 * @param {Identity} identity @param {AbortController} stopper @param {() => Promise<void>} work
 */
export async function exclusively(identity, stopper, work) {
  const { signal } = stopper;
  /** @type {Promise<void> | undefined} */
  let working;
  const begin = () => {
    working = work();
    return working;
  };
  try {
    await navigator.locks.request(sharedLockOf(identity), { mode: "shared", signal }, () =>
      navigator.locks.request(nameOf(identity), { signal }, begin),
    );
  } catch (error) {
    if (!(error instanceof DOMException && error.name === "AbortError")) throw error;
    stopper.abort();
    await working;
  }
}

/** @param {Identity} identity */
function sharedLockOf(identity) {
  return `${nameOf(identity)} started`;
}

/** Return the name of an identity's database and exclusive lock. @param {Identity} identity */
function nameOf({ broker, user }) {
  return `fedwatt ${user} ${broker}`;
}
