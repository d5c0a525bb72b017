/**
 * Drives the session logic with the link, the clock, the page's conditions and the work of each session.
 *
 * `../protocol/session.js` decides what happens. This module turns messages and finished work into its events, and
 * carries out its actions. A `Driver` lasts for one start of an agent.
 *
 * @import { Engine } from "../engine.js"
 * @import { Settings } from "../settings.js"
 * @import { Action, Event } from "../protocol/events.js"
 * @import { Assign, Bytes, Device, DownMessage, Log, UpMessage } from "../protocol/types.js"
 * @import { Blocker } from "./conditions.js"
 * @import { State } from "./state.js"
 * @import { Standing, Status } from "./status.js"
 *
 * @typedef {object} Host What the agent provides.
 * @property {Settings} settings
 * @property {State} state
 * @property {Engine} engine
 * @property {() => boolean} holdsScreen
 * @property {() => void} onChange Called when `status` may have changed.
 */

import { CAPABILITIES } from "../engine.js";
import { randomHex } from "../protocol/blobs.js";
import { Link } from "../protocol/link.js";
import { SessionLogic } from "../protocol/session.js";
import { now_s } from "./clock.js";
import { Conditions, obstaclesOf } from "./conditions.js";
import { describe } from "./description.js";
import { detailOf, messageOf } from "./errors.js";
import { modelStatus, standing, unsuitable } from "./status.js";
import { Work } from "./work.js";

const RECEIPTS_S = 5;
const MAX_TIMER_S = 3600; // a timer of over 24 days would fire at once
const FLUSH_EVERY_S = 10; // how often to try again to save what full storage would not take

export class Driver {
  /** Why the server will not have this device, once it has said so. @type {"revoked" | "replaced" | null} */
  refusal = null;

  #host;
  #conditions;
  #logic;
  #link;
  #stopper;
  /** The work of the open session. @type {Work | null} */
  #work = null;
  /** @type {Blocker[]} */
  #blockers = [];
  /** Why the last session failed, for the person. */
  #problem = "";
  /** @type {{version: number | null, notes: string[]}} */
  #last = { version: null, notes: [] };
  /** Events that wait for the actions of an earlier one. @type {Event[]} */
  #events = [];
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #timer;
  /** How many sessions in a row have not completed. */
  #misses = 0;
  /** How often the owner has been asked to approve a run. */
  #questions = 0;
  /** The latest write of the journal. @type {Promise<unknown>} */
  #saving = Promise.resolve();
  /** Settles when the link has been given all of the session logic's messages so far. */
  #outbox = Promise.resolve();
  #hasEnded = false;

  /**
   * @param {Host} host @param {AbortController} stopper It ends `serve`, and is aborted by a refusal.
   * @param {Device} device @param {Conditions} conditions
   * @param {Bytes | null} delta That of the upload in the journal, if it is still whole.
   */
  constructor(host, stopper, device, conditions, delta) {
    this.#host = host;
    this.#stopper = stopper;
    this.#conditions = conditions;
    const journal = delta ? host.state.journal : { ...host.state.journal, upload: null };
    // A resumed session keeps its instance, so the coordinator need not wait to see whether the old one still lives.
    const instance = journal.upload?.assign.instance ?? randomHex(8);
    const needsApproval = Boolean(host.settings.approves);
    const settings = { device, needsApproval, instance, capabilities: CAPABILITIES, random: Math.random };
    const { dataset, tags } = host.settings.identity;
    this.#logic = new SessionLogic({ ...settings, dataset, tags }, journal, now_s());
    this.#link = new Link(host.settings.identity, {
      onChange: () => this.#followLink(),
      onMessage: (message) => this.#receive(message),
      onRefused: () => this.#refuse("revoked"),
    });
    if (delta && journal.upload) this.#begin(journal.upload.assign).offer(journal.upload.offer.delta, delta);
  }

  /** @param {Host} host @param {AbortController} stopper */
  static async create(host, stopper) {
    const { settings, state } = host;
    const delta = state.journal.upload && (await state.tensors.readDelta(state.journal.upload.offer.delta));
    return new Driver(host, stopper, await describe(settings.device, settings.threads), await Conditions.open(), delta);
  }

  /** Take part in sessions until the stopper is aborted. Then end any session, say goodbye, and disconnect. */
  async serve() {
    const { signal } = this.#stopper;
    if (signal.aborted) return;
    const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
    const { store, models } = this.#host.state;
    store.onChange = models.onChange = () => this.follow();
    this.#conditions.watch(() => this.follow(), signal);
    document.addEventListener("visibilitychange", () => this.#link.connect(), { signal });
    addEventListener("online", () => this.#link.connect(), { signal });
    addEventListener("offline", () => this.#link.reset(), { signal });
    const flusher = setInterval(() => store.flush(), FLUSH_EVERY_S * 1000);
    try {
      this.follow();
      if (this.#logic.run) this.#ask(this.#logic.run); // that of a resumed upload
      if (!this.#logic.run) this.#joinPreferredRun();
      this.#link.connect();
      await stopped;
    } finally {
      clearInterval(flusher);
      this.#dispatch({ kind: "stopping" });
      await this.#awaitReceipts();
      this.#hasEnded = true;
      clearTimeout(this.#timer);
      await this.#outbox;
      await this.#link.close();
      await store.flush();
    }
  }

  /** Begin as if called to the run that the owner prefers. A service leaves a browser with the run that it names. */
  #joinPreferredRun() {
    const run = this.#host.settings.prefers?.();
    if (run) this.#dispatch({ kind: "call", body: { run, has_census: false } });
  }

  /** Give the last logs a moment to be answered, or the totals would lack their cost until the next start. */
  async #awaitReceipts() {
    const deadline_s = now_s() + RECEIPTS_S;
    while (this.#logic.awaitsAnswer && !this.#link.hasFailed && !this.refusal && now_s() < deadline_s) {
      await new Promise((resolve) => setTimeout(resolve, 20));
    }
  }

  /** Tell the session logic how the conditions, the screen and the stored model stand now. */
  follow() {
    const { state, settings, holdsScreen } = this.#host;
    const wasHidden = this.#blockers.includes("hidden");
    this.#blockers = this.#conditions.blockers(settings.require);
    if (state.store.isFull) this.#blockers.unshift("storage");
    this.#dispatch({ kind: "model", final: state.models.final?.tag ?? null });
    this.#dispatch({ kind: "screen", isHeld: holdsScreen() && !this.#blockers.includes("hidden") });
    this.#dispatch({ kind: "obstacles", obstacles: obstaclesOf(this.#blockers) });
    // The backoff after one miss is shorter than the time that a new instance takes.
    if (wasHidden && !this.#blockers.includes("hidden") && this.#misses > 1) this.#endBackoff();
  }

  /** Try again whatever the owner may have mended. */
  retry() {
    this.#host.state.store.flush();
    this.#link.connect();
    if (this.#logic.run) this.#ask(this.#logic.run);
    if (this.#problem) this.#endBackoff();
  }

  /** @returns {Status} */
  get status() {
    const { run, phase, totals } = this.#logic;
    const work = this.#work;
    const progress = work && { download: work.download.progress, compute: work.trained, upload: work.upload?.progress };
    return {
      ...this.#standing(),
      ...this.#last,
      ...totals,
      ...modelStatus(this.#host.state.models),
      run,
      phase,
      progress: (phase && progress?.[phase]) ?? null,
    };
  }

  /** @returns {Standing} */
  #standing() {
    const { run, phase, approval } = this.#logic;
    const { final, latest } = this.#host.state.models;
    if (!phase && final && !latest && (run === null || run === final.run)) return standing("finished");
    if (!this.#link.isOnline) return standing(this.#link.hasFailed ? "offline" : "connecting");
    if (approval !== "approved") return standing(approval);
    if (phase) return standing(this.#work?.assign.final ? "delivery" : phase);
    if (this.#blockers.length > 0) return standing(this.#blockers[0]);
    if (this.#problem) return unsuitable(this.#problem);
    return standing(run ? "waiting" : "no_run");
  }

  /** Check in as a new instance. The coordinator then ends the wait that it imposes after failed sessions. */
  #endBackoff() {
    if (this.#work) return;
    this.#problem = "";
    this.#dispatch({ kind: "renamed", instance: randomHex(8) });
  }

  #followLink() {
    if (this.#link.isOnline) {
      this.#dispatch({ kind: "online" });
      this.#work?.download.hurry();
    }
    this.#host.onChange();
  }

  /** Pass a message to the transfer that it is for, or else to the session logic. @param {DownMessage} message */
  #receive(message) {
    switch (message.kind) {
      case "chunk":
        if (this.#logic.phase !== "download") break;
        this.#work?.download.accept(message.body);
        this.#dispatch({ kind: "moved", size_bytes: message.body.data.length });
        break;
      case "want":
        if (this.#logic.approval === "approved") this.#work?.upload?.serve(message.body);
        break;
      case "refusal":
        if (message.body.instance === this.#logic.instance) this.#refuse("replaced");
        break;
      default:
        if (message.kind === "call" && message.body.run !== this.#logic.run) this.#leaveRun();
        this.#dispatch(message);
    }
  }

  /** Forget what was wrong with the last run, which may have had other needs of data and of storage. */
  #leaveRun() {
    const { store, files, models } = this.#host.state;
    this.#problem = "";
    if (store.isFull) files.keepOnly(models.hashes).catch(() => {});
  }

  /** @param {"revoked" | "replaced"} refusal */
  #refuse(refusal) {
    this.refusal = refusal;
    this.#stopper.abort();
  }

  /** Give the session logic an event, and carry out its actions before it gets the next. @param {Event} event */
  #dispatch(event) {
    if (this.#hasEnded && event.kind !== "receipt") return;
    this.#events.push(event);
    if (this.#events.length > 1) return;
    try {
      for (const next of this.#events) for (const action of this.#logic.handle(next, now_s())) this.#perform(action);
    } finally {
      this.#events = [];
    }
    this.#link.holdBack_s = this.#logic.checkIns.delay_s;
    clearTimeout(this.#timer);
    const wait_s = Math.min(this.#logic.wake_s - now_s(), MAX_TIMER_S);
    if (!this.#stopper.signal.aborted)
      this.#timer = setTimeout(() => this.#dispatch({ kind: "tick" }), Math.ceil(wait_s * 1000));
    this.#host.onChange();
  }

  /** @param {Action} action */
  #perform(action) {
    switch (action.kind) {
      case "send":
        this.#send(action.message);
        break;
      case "save":
        this.#saving = this.#host.state.save(action.journal);
        break;
      case "ask":
        this.#ask(action.run);
        break;
      case "download":
        this.#begin(action.assign).fetch();
        break;
      case "train":
        this.#work?.compute();
        break;
      case "halt":
        this.#halt(action.log);
    }
  }

  /**
   * Send messages in order. A completed session's log waits for the journal, or a page that is closed just then would
   * leave a round in the ledger that the totals lack. Other logs do not, as they may be sent while the page unloads.
   *
   * @param {UpMessage} message
   */
  #send(message) {
    const saving = message.kind === "log" && message.body.outcome === "completed" ? this.#saving : null;
    const send = () => {
      if (!this.refusal) this.#link.send(message); // a refused client must not speak under that name
    };
    this.#outbox = Promise.all([this.#outbox, saving]).then(send).catch(reportError);
  }

  /**
   * Ask the owner whether to take part in a run. An error counts as no, and only the last question's answer counts.
   *
   * @param {string} run
   */
  async #ask(run) {
    const { approves } = this.#host.settings;
    if (!approves) return;
    const question = ++this.#questions;
    let isApproved = false;
    try {
      isApproved = Boolean(await approves(run));
    } catch (error) {
      reportError(error);
    }
    if (question === this.#questions) this.#dispatch({ kind: "approval", run, isApproved });
  }

  /** @param {Assign} assign */
  #begin(assign) {
    const { state, engine, settings } = this.#host;
    this.#last.version = assign.version;
    this.#work = new Work(assign, {
      state,
      engine,
      examples: settings.examples,
      minRows: settings.minRows,
      send: (message) => this.#link.send(message),
      report: (event) => this.#dispatch(event),
      fail: (error) => {
        this.#problem = messageOf(error);
        this.#dispatch({ kind: "faulted", detail: detailOf(error) });
      },
    });
    return this.#work;
  }

  /** Stop a session's work. If it got as far as a delta, delete that and any older weights. @param {Log} log */
  #halt(log) {
    const work = this.#work;
    this.#work = null;
    this.#misses = log.outcome === "completed" ? 0 : this.#misses + 1;
    work?.halt();
    if (!work?.upload) return;
    const { files, models, tensors } = this.#host.state;
    tensors.forgetDelta();
    files.keepOnly(models.hashes).catch(() => {});
    this.#last.notes = work.notes;
    this.#problem = log.outcome === "failed" ? `the server rejected its update (${log.detail})` : "";
  }
}
