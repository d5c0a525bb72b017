/**
 * The agent that a page creates. `docs/how-to/embed-in-a-site.md` is its reference.
 *
 * @import { Examples } from "./data/types.js"
 * @import { Condition } from "./device/conditions.js"
 * @import { ModelKind } from "./device/models.js"
 * @import { Standing, Status } from "./device/status.js"
 * @import { AgentOptions } from "./settings.js"
 */

import { Driver } from "./device/driver.js";
import { messageOf } from "./device/errors.js";
import { exclusively, State } from "./device/state.js";
import { modelStatus, NO_ACTIVITY, standing } from "./device/status.js";
import { Engine } from "./engine.js";
import { EMPTY_JOURNAL, isSettled } from "./protocol/journal.js";
import { checkConditions, settingsOf } from "./settings.js";

const OTHER_TAB_S = 1; // the page before a reload gives the identity up within this time
const REOPEN_EVERY_S = 5;
/** @type {Status} */
const NEW = Object.freeze({ ...standing("stopped"), ...NO_ACTIVITY, ...EMPTY_JOURNAL.totals, ...modelStatus(null) });

/** A device in a browser, which trains whenever it is asked and able. It fires "change" with each new `status`. */
export class Agent extends EventTarget {
  #settings;
  #engine;
  #status = NEW;
  #holdsScreen = false;
  #predictions = 0;
  /** The reads of the serving state that are under way. @type {Set<Promise<unknown>>} */
  #reads = new Set();
  /** The latest start. @type {{stopper: AbortController, onlySettles: boolean, ended: Promise<void>} | null} */
  #start = null;
  /** @type {{driver: Driver, state: State} | null} */
  #serving = null;

  /** @param {AgentOptions} options */
  constructor(options) {
    super();
    this.#settings = settingsOf(options);
    const { runtimeUrl, threads, memoryBytes } = this.#settings;
    this.#engine = new Engine({ runtimeUrl, threads, memoryBytes });
  }

  get status() {
    return this.#status;
  }

  /** Whether the page holds a wake lock. The page must say so, for the lit screen to be priced. */
  get holdsScreen() {
    return this.#holdsScreen;
  }

  set holdsScreen(isHeld) {
    this.#holdsScreen = Boolean(isHeld);
    this.#serving?.driver.follow();
  }

  /** The training conditions. @returns {readonly Condition[]} */
  get require() {
    return [...this.#settings.require];
  }

  set require(conditions) {
    this.#settings.require = checkConditions(conditions);
    this.#serving?.driver.follow();
  }

  /** Read the stored totals and model into `status`, without connecting. */
  async load() {
    await this.#withState(async () => {});
  }

  /** Start to take part. It does not wait for the connection: `status` tells how that goes. */
  async start() {
    if (this.#start && !this.#start.stopper.signal.aborted && !this.#start.onlySettles) return;
    this.#begin(false);
    this.#update(standing("connecting"));
  }

  /** End any session, send its log, and disconnect. `start` goes on from there. */
  async stop() {
    this.#start?.stopper.abort();
    await this.#start?.ended;
  }

  /** Stop, and deliver whatever an earlier page or start has left for the coordinator. It connects only for that. */
  async settle() {
    await this.#begin(true);
  }

  /** Stop, and delete the models, logs and totals of this identity. It needs no network. */
  async erase() {
    await this.stop();
    this.#engine.close();
    await State.erase(this.#settings.identity);
    this.#update(NEW);
  }

  /** Try again at once, after the examples have changed, space was freed, or `approves` would answer otherwise. */
  retry() {
    this.#serving?.driver.retry();
  }

  /**
   * Return a prediction for each example, by the final model, or else by the latest weights that the device received.
   *
   * @param {Examples} examples They need no labels.
   * @param {{model?: ModelKind}} options
   */
  async predict(examples, { model } = {}) {
    if (model !== undefined && model !== "final" && model !== "latest") {
      throw new TypeError('model must be "final" or "latest"');
    }
    this.#predictions += 1;
    try {
      return await this.#engine.predict(await this.#withState((state) => state.models.request(examples, model)));
    } finally {
      this.#predictions -= 1;
    }
  }

  /** Stop the latest start, and make another once that has ended. @param {boolean} onlySettles */
  #begin(onlySettles) {
    this.#start?.stopper.abort();
    const stopper = new AbortController();
    const before = this.#start?.ended ?? Promise.resolve();
    this.#start = { stopper, onlySettles, ended: before.then(() => this.#run(stopper, onlySettles)) };
    return this.#start.ended;
  }

  /**
   * Serve once no other tab does, until stopped or refused.
   *
   * @param {AbortController} stopper @param {boolean} onlySettles
   */
  async #run(stopper, onlySettles) {
    let end = standing("stopped");
    if (!stopper.signal.aborted) this.#update(standing("connecting"));
    const waiting = setTimeout(() => this.#update(standing("other_tab")), OTHER_TAB_S * 1000);
    try {
      await exclusively(this.#settings.identity, stopper, async () => {
        clearTimeout(waiting);
        end = await this.#serve(stopper, onlySettles);
      });
    } catch (error) {
      end = { ...end, reason: `The agent cannot run in this browser: ${messageOf(error)}` };
      reportError(error);
    }
    clearTimeout(waiting);
    stopper.abort();
    if (this.#predictions === 0) this.#engine.close();
    this.#update({ ...end, phase: null, progress: null });
  }

  /**
   * Serve, and return how that ended.
   *
   * @param {AbortController} stopper @param {boolean} onlySettles @returns {Promise<Standing>}
   */
  async #serve(stopper, onlySettles) {
    const state = await this.#openState(stopper.signal);
    if (!state) return standing("stopped");
    try {
      this.#update(state.journal.totals); // the tab that had the identity may have added to them
      if (onlySettles && isSettled(state.journal)) return standing("stopped");
      const host = {
        state,
        settings: this.#settings,
        engine: this.#engine,
        holdsScreen: () => this.#holdsScreen,
        onChange: () => this.#serving && this.#update(this.#serving.driver.status),
      };
      const driver = await Driver.create(host, stopper);
      this.#serving = { driver, state };
      const serving = driver.serve();
      if (onlySettles) stopper.abort();
      await serving;
      return standing(driver.refusal ?? "stopped");
    } finally {
      this.#serving = null;
      await Promise.allSettled(this.#reads);
      await state.store.close();
    }
  }

  /**
   * Open the stored state, and keep trying while the browser refuses. Return null if stopped.
   *
   * @param {AbortSignal} signal
   */
  async #openState(signal) {
    while (!signal.aborted) {
      try {
        return await State.open(this.#settings.identity);
      } catch {
        this.#update(standing("no_storage"));
      }
      await pause(REOPEN_EVERY_S, signal);
    }
    return null;
  }

  /**
   * Read from the state. Unless this agent serves, open it for that, and bring `status` in line with it.
   *
   * @template T @param {(state: State) => Promise<T>} read
   */
  async #withState(read) {
    if (this.#serving) {
      const reading = read(this.#serving.state);
      this.#reads.add(reading);
      return reading.finally(() => this.#reads.delete(reading));
    }
    const state = await State.open(this.#settings.identity);
    try {
      return await read(state);
    } finally {
      if (!this.#serving) this.#update({ ...state.journal.totals, ...modelStatus(state.models) });
      await state.store.close();
    }
  }

  /** @param {Partial<Status>} changes */
  #update(changes) {
    const status = Object.freeze({ ...this.#status, ...changes });
    if (JSON.stringify(status) === JSON.stringify(this.#status)) return;
    this.#status = status;
    this.dispatchEvent(new Event("change"));
  }
}

/** Wait for so long, or until the signal is aborted. @param {number} duration_s @param {AbortSignal} signal */
function pause(duration_s, signal) {
  return new Promise((resolve) => {
    signal.onabort = resolve;
    setTimeout(resolve, signal.aborted ? 0 : duration_s * 1000);
  });
}
