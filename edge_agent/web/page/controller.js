/**
 * Joins the page's parts: the membership, the person's data and choices, and the library's agent.
 *
 * Theory of operation. Whatever changes, `#update` applies one rule. The agent runs while this browser has joined, has
 * agreed to the task that the server offers, is not paused and has enough data. It then sends "change", and each view
 * draws itself from this object. The library itself sees to a hidden page, the battery and the network. A page that
 * is paused, or asks for a new consent, still delivers what the last one left, as the totals would lack its cost.
 *
 * A service may offer several tasks. The page shows one, and has the agent ask for that run. It keeps to the run that
 * was agreed to while that is served. Otherwise it shows the run that the agent is called to, which needs a new consent.
 *
 * Everything that asks the server or changes the membership goes through one queue, so a slow answer never overtakes
 * a later one.
 */

import { Agent, sample } from "../src/index.js";
import { Membership } from "./membership.js";
import { OwnData } from "./own_data.js";
import { explain } from "./problems.js";
import { Store } from "./store.js";
import { chooseTask, hasSameTerms } from "./task.js";
import { WakeLock } from "./wake_lock.js";

/** @import { Choices } from "./store.js" */

/** How often the server is asked while the page waits for its task, and at other times. */
const POLL_MS = { waiting: 2000, otherwise: 20_000 };
/** A short loss of the network does not let the screen go off, as that would end the training. */
const OFFLINE_GRACE_MS = 60_000;
/** A run that is just being resumed may not take the browser at once. After this many calls to others, it never will. */
const MAX_CALLS_AWAY = 3;
/** @type {Choices} */
const NO_CHOICES = { id: "choices", operator: "", agreed: null, isPaused: false, require: ["charging", "unmetered"] };

export class Controller extends EventTarget {
  #store = new Store();
  #runtimeUrl;
  /** @type {Promise<unknown>} */
  #queue = Promise.resolve();
  #agentUser = "";
  /** What the agent was last told to do. @type {"start" | "settle" | "stop"} */
  #order = "stop";
  #isClosed = false;
  #isFetchingSample = false;
  #askedMs = 0;
  /** How often the agent was called away from the agreed run since it last worked. */
  #callsAway = 0;
  #lastLiveMs = Number.NEGATIVE_INFINITY;

  membership = new Membership();
  data = new OwnData(this.#store);
  wakeLock = new WakeLock(() => this.#update());
  choices = NO_CHOICES;
  /** @type {Agent | null} */
  agent = null;
  /** The task that the server offers, or else the one last agreed to. @type {Choices["agreed"]} */
  task = null;
  /** @type {"" | "joining" | "leaving"} */
  busyWith = "";
  /** How the person left, if they just did. @type {"" | "told" | "untold"} */
  departure = "";
  /** Why the server's sample is not here, or nothing. */
  sampleProblem = "";

  /** @param {string} runtimeUrl */
  constructor(runtimeUrl) {
    super();
    this.#runtimeUrl = runtimeUrl;
    this.data.addEventListener("change", () => this.#update());
    this.data.addEventListener("examples", () => this.agent?.retry());
  }

  /** Read what is stored, and from then on keep asking the server. */
  async open() {
    await this.membership.load();
    await this.data.load();
    this.choices = (await this.#store.all("choices"))[0] ?? NO_CHOICES;
    await this.refresh();
    this.#poll();
  }

  /** Stop for good, as another tab has taken over. */
  close() {
    this.#isClosed = true;
    this.#update();
  }

  get hasAgreed() {
    const { agreed } = this.choices;
    return Boolean(this.membership.hasJoined && agreed && this.task && hasSameTerms(agreed, this.task));
  }

  /** Whether the server is running a task now. */
  get isServing() {
    return Boolean(this.membership.offer?.task);
  }

  get hasFinished() {
    if (!this.agent || !this.hasAgreed) return false;
    const { state, model, model_run } = this.agent.status;
    return model_run === this.task?.run && (state === "finished" || (model === "final" && !this.isServing));
  }

  get operator() {
    return this.membership.offer?.operator ?? this.choices.operator;
  }

  /** Use a link that was opened in this tab after the page had loaded. */
  openLink() {
    this.membership.readLink();
    return this.refresh();
  }

  refresh() {
    this.#askedMs = performance.now();
    return this.#inTurn(() => this.membership.refresh());
  }

  /** Agree to the task that is on the screen, join if need be, and train. */
  start() {
    const { task, operator } = this;
    this.#callsAway = 0;
    this.busyWith = "joining";
    this.#update();
    return this.#inTurn(async () => {
      try {
        if (!this.membership.hasJoined && this.data.sample) await this.data.removeFile("sample"); // another member's
        await this.membership.join();
        if (!this.membership.hasJoined) return;
        await this.#choose({ agreed: task, operator, isPaused: false });
        navigator.storage?.persist?.().catch(() => {});
      } finally {
        this.busyWith = "";
      }
    });
  }

  pause() {
    return this.#choose({ isPaused: true });
  }

  /** @param {Choices["require"]} conditions */
  require(conditions) {
    if (this.agent) this.agent.require = conditions;
    return this.#choose({ require: conditions });
  }

  /** Erase everything. The person's data goes first, as that does not wait for the server. */
  async leave() {
    this.busyWith = "leaving";
    this.choices = NO_CHOICES;
    this.#update();
    const erasing = this.data.eraseAll();
    await this.#inTurn(async () => {
      try {
        await Promise.all([erasing, this.agent?.erase()]);
        this.departure = (await this.membership.leave()) ? "told" : "untold";
        await this.membership.refresh();
      } finally {
        this.busyWith = "";
      }
    });
  }

  /** Apply a choice at once, so that even full storage cannot prevent a pause. @param {Partial<Choices>} changes */
  async #choose(changes) {
    this.choices = { ...this.choices, ...changes };
    this.#update();
    await this.#store.put("choices", [this.choices]);
  }

  /** Run a job after those before it, then bring the task, the agent and the sample in line. @param {() => Promise<void>} job */
  #inTurn(job) {
    const done = this.#queue.then(async () => {
      try {
        await job();
      } finally {
        await this.#adoptTask();
        await this.#adoptIdentity();
        this.#update();
        this.#fetchSample();
      }
    });
    this.#queue = done.catch(() => {});
    return done;
  }

  async #poll() {
    while (!this.#isClosed) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MS.waiting));
      const { isOffline, refusal } = this.membership;
      const isWaiting = !this.hasFinished && (!this.isServing || isOffline);
      const isDue = isWaiting || performance.now() - this.#askedMs > POLL_MS.otherwise;
      if (isDue && !refusal && !document.hidden) await this.refresh().catch(reportError);
    }
  }

  async #adoptTask() {
    const { offer, hasJoined } = this.membership;
    const agreed = hasJoined ? this.choices.agreed : null;
    const tasks = offer?.tasks ?? [];
    const called = this.#order === "start" && this.agent?.status.cause === "declined" ? this.agent.status.run : null;
    const isCalledAway = called && called !== agreed?.run && tasks.some(({ run }) => run === agreed?.run);
    if (isCalledAway && ++this.#callsAway < MAX_CALLS_AWAY) {
      await this.agent?.stop();
      this.#order = "stop"; // so that it starts again, and asks for the agreed run
    }
    const kept = this.#callsAway < MAX_CALLS_AWAY ? agreed?.run : null;
    const task = chooseTask(tasks, [kept, called, this.task?.run]) ?? agreed;
    if (JSON.stringify(task) === JSON.stringify(this.task)) return;
    if (task) await this.data.setTask(task);
    this.task = task;
  }

  async #adoptIdentity() {
    const identity = this.membership.hasJoined ? this.membership.identity : null;
    if ((identity?.user ?? "") === this.#agentUser) return;
    const last = this.agent;
    [this.agent, this.#agentUser, this.#order] = [null, identity?.user ?? "", "stop"];
    await last?.stop();
    if (!identity) return;
    const agent = new Agent({
      identity,
      runtimeUrl: this.#runtimeUrl,
      require: this.choices.require,
      examples: () => this.#examplesIfStillAgreed(),
      approves: (run) => this.hasAgreed && run === this.task?.run,
      prefers: () => (this.isServing ? (this.task?.run ?? null) : null),
    });
    let lastCause = "";
    agent.addEventListener("change", () => {
      const { cause } = agent.status;
      // The agent is the first to hear of a new run or a revocation.
      if (cause !== lastCause && (cause === "declined" || cause === "revoked")) this.refresh().catch(reportError);
      if (agent.status.state === "working") this.#callsAway = 0;
      lastCause = cause;
      this.#update();
    });
    await agent.load();
    this.agent = agent;
  }

  /** Look at the task again before a session reads the data. A run may start again with other terms, under its name. */
  async #examplesIfStillAgreed() {
    await this.refresh();
    if (!this.hasAgreed) throw new Error("its owner has not agreed to the task's new terms");
    return this.data.examples();
  }

  async #fetchSample() {
    const { identity, offer } = this.membership;
    const isWanted = offer?.has_sample && this.hasAgreed && !this.choices.isPaused && !this.data.source;
    if (!identity || !isWanted || this.#isClosed || this.#isFetchingSample) return;
    this.#isFetchingSample = true;
    try {
      const npz = await sample(identity);
      if (this.hasAgreed) await this.data.setFile("sample", "the sample", npz); // unless the person has left meanwhile
      this.sampleProblem = "";
    } catch (error) {
      this.sampleProblem = explain(error);
    }
    this.#isFetchingSample = false;
    this.#update();
  }

  #update() {
    const { agent } = this;
    // A batch of photos that is being added does not start the agent halfway, nor stop one that is running.
    const hasData = this.data.source !== null && (this.#order === "start" || !this.data.activity);
    const takesPart = this.hasAgreed && !this.choices.isPaused;
    const shouldRun = takesPart && hasData && !this.#isClosed;
    const shouldSettle = this.choices.agreed && !takesPart && !this.#isClosed; // paused, or a new consent is needed
    const order = shouldRun ? "start" : shouldSettle ? "settle" : "stop";
    if (agent && order !== this.#order) {
      this.#order = order;
      queueMicrotask(() => agent[order]());
    }
    this.wakeLock.want(shouldRun && this.#servesLiveRun());
    if (agent && agent.holdsScreen !== this.wakeLock.isHeld) agent.holdsScreen = this.wakeLock.isHeld;
    if (!this.#isClosed) this.dispatchEvent(new Event("change"));
  }

  #servesLiveRun() {
    const state = this.agent?.status.state;
    if (state === "connecting") return performance.now() - this.#lastLiveMs < OFFLINE_GRACE_MS;
    const isLive = (state === "working" || state === "waiting") && this.isServing;
    this.#lastLiveMs = isLive ? performance.now() : Number.NEGATIVE_INFINITY;
    return isLive;
  }
}
