/**
 * The life cycle of a browser's sessions, as a state machine without I/O.
 *
 * Theory of operation
 * -------------------
 *
 * `SessionLogic.handle(event, now_s)` takes one event and returns a list of actions. Its driver, `../device/driver.js`,
 * carries them out and feeds their results back as events. So a test can play any order of messages and failures.
 * `events.js` lists the events and the actions.
 *
 * A device has at most one session, which passes through three phases:
 *
 *     no session --assign--> download --downloaded--> compute --trained--> upload --release--> no session
 *
 * A session ends early on a fault, at the end of its lease, when an obstacle appears, or when a newer session or
 * another run takes over. A *delivery* is a session that fetches a finished run's model. Its lease starts afresh
 * whenever it makes progress.
 *
 * Any message may be lost, repeated or late, and the page may be closed at any time. Four rules deal with that:
 *
 * 1. An offer is repeated until its release, a log until its receipt, and a hello until it is noted; see
 *    `checkins.js`.
 * 2. Repeats are harmless. An assign for the current session, or for one that has ended, is ignored.
 * 3. All that must outlive the page is in the *journal*; see `journal.js`. If a page was closed during an upload, the
 *    next one goes on with that, once the owner has approved the run again.
 * 4. A hello goes after the logs, so the coordinator can tell which sessions never reached the journal. Once stopped,
 *    the device takes no assign, and says so in a last hello. That closes any session which was on its way.
 *
 * @import { Action, Event, Obstacles } from "./events.js"
 * @import { StoredJournal } from "./journal.js"
 * @import { Assign, Device, Outcome, Receipt, Release, UpMessage } from "./types.js"
 */

import { CheckIns, HELLO_EVERY_S } from "./checkins.js";
import { Journal } from "./journal.js";
import { DEFAULT_DATASET, usesData } from "./messages.js";
import { OpenSession } from "./open_session.js";

const SNAPSHOT_EVERY_S = 3; // how often to store the open session's log, and to repeat its offer
const LOGS_AT_ONCE = 50; // in one check-in, which keeps it within the coordinator's rate limit
const STOPPED = "stopped"; // the `idle` of a last hello, which the protocol fixes
/** The `idle` of a device whose owner has not agreed to the current run. */
const UNAPPROVED = { asked: "waiting for its owner's approval", declined: "declined: its owner does not approve" };

export class SessionLogic {
  /** The run that the coordinator last named. @type {string | null} */
  run = null;
  /** What the owner has said of that run. @type {"approved" | "asked" | "declined"} */
  approval = "approved";

  #settings;
  #journal;
  /** @type {OpenSession | null} */
  #session = null;
  /** @type {Obstacles} */
  #obstacles = { training: "", upload: "", delivery: "" };
  /** @type {string | null} */
  #final = null;
  #isStopped = false;
  #now_s;

  /**
   * @param {object} settings
   * @param {Device} settings.device
   * @param {string} settings.instance
   * @param {readonly string[]} settings.capabilities
   * @param {string} [settings.dataset] By this and its `tags`, a service's tasks pick the device.
   * @param {string[]} [settings.tags]
   * @param {boolean} settings.needsApproval Whether to ask the owner before the first session of each run.
   * @param {() => number} settings.random Gives a number from 0 to 1.
   * @param {StoredJournal} stored What the last page left.
   * @param {number} now_s
   */
  constructor(settings, stored, now_s) {
    this.#settings = settings;
    this.#now_s = now_s;
    this.#journal = new Journal(stored, now_s);
    this.checkIns = new CheckIns(settings.random);
    this.instance = settings.instance;
    this.#session = stored.upload && this.#journal.resume(stored.upload, settings.device, now_s);
    if (this.#session) {
      this.run = this.#session.assign.run;
      this.checkIns.beginSession(now_s);
      if (settings.needsApproval) this.approval = "asked";
    }
  }

  get totals() {
    return this.#journal.totals;
  }

  /** When the next tick is needed. */
  get wake_s() {
    const { deadline_s = Infinity, repeat_s = Infinity } = this.#session ?? {};
    return Math.min(this.checkIns.due_s, this.#journal.due_s, deadline_s, repeat_s);
  }

  /** Whether a stop should wait: for a receipt, or for the run's name, without which nothing can be settled. */
  get awaitsAnswer() {
    if (this.run === null) return this.#journal.logs.length > 0 || this.#journal.isCheckedIn;
    return this.#awaitsReceipt;
  }

  /** Whether a log of the current run has had no receipt yet. */
  get #awaitsReceipt() {
    return this.#journal.logs.some((log) => log.run === this.run);
  }

  /** The phase of the open session, or null. */
  get phase() {
    return this.#session?.meter.phase ?? null;
  }

  /** Take one event, and return the actions to carry out, in order. @param {Event} event @param {number} now_s */
  handle(event, now_s) {
    this.#journal.elapse(now_s - this.#now_s);
    this.#now_s = now_s;
    return this.#isStopped ? this.#handleWhenStopped(event) : this.#handle(event);
  }

  /** @param {Event} event @returns {Action[]} */
  #handle(event) {
    switch (event.kind) {
      case "online":
        return [...this.#otherRunsLogs(), ...this.#checkIn(), ...(this.#session ? this.#repeat(this.#session) : [])];
      case "tick":
        return this.#tick();
      case "call":
        if (event.body.has_census) return [];
        this.checkIns.onCall();
        this.#journal.isCheckedIn = true;
        return [...this.#join(event.body.run), this.#save(), ...this.#otherRunsLogs(), ...this.#checkIn()];
      case "noted":
        if (event.body.instance === this.instance) this.checkIns.onNoted(event.body, this.#now_s, this.#awaitsReceipt);
        return [];
      case "census":
        this.checkIns.onCensus(event.body, this.#now_s);
        return [];
      case "probe":
        return event.body.instance === this.instance ? this.#checkIn() : [];
      case "assign":
        return this.#begin(event.body);
      case "receipt":
        return this.#settle(event.body);
      case "obstacles":
        return this.#changeAvailability(() => {
          this.#obstacles = event.obstacles;
        });
      case "approval":
        return this.#changeAvailability(() => {
          if (event.run !== this.run) return;
          if (this.#session && this.approval === "asked") this.#session.repeat_s = this.#now_s; // its offer has waited
          this.approval = event.isApproved ? "approved" : "declined";
        });
      case "screen":
        this.#journal.holdsScreen = event.isHeld;
        return [this.#save()];
      case "model":
        if (event.final !== this.#final) this.checkIns.hurry(this.#now_s + SNAPSHOT_EVERY_S);
        this.#final = event.final;
        return [];
      case "renamed":
        this.instance = event.instance;
        return this.#checkIn();
      case "stopping":
        this.#isStopped = true;
        return [...this.#end("dropped", "the agent was stopped"), ...this.#signOff()];
      default:
        return this.#session ? this.#handleInSession(event, this.#session) : [];
    }
  }

  /** Only settle the logs. The stop may have come before the connection, or the run's name. @param {Event} event */
  #handleWhenStopped(event) {
    if (event.kind === "receipt") return this.#settle(event.body);
    if (event.kind === "call") this.run = event.body.run;
    return event.kind === "call" || event.kind === "online" ? this.#signOff() : [];
  }

  #signOff() {
    if (this.run !== null) this.#journal.isCheckedIn = false;
    return [this.#save(), ...this.#otherRunsLogs(), ...this.#checkIn(), send({ kind: "bye", body: {} })];
  }

  /** Any event that matches nothing here is a repeat, or out of date. @param {Event} event @param {OpenSession} session */
  #handleInSession(event, session) {
    const { assign, meter } = session;
    if (event.kind === "counted") meter.count(event.counters);
    if (event.kind === "faulted") return this.#end("failed", event.detail);
    if (event.kind === "release" && event.body.session === assign.session) return this.#release(event.body, session);
    if (event.kind === "moved") session.moved(event.size_bytes, this.#now_s);
    if (event.kind === "downloaded" && meter.phase === "download") {
      session.enter("compute", this.#now_s);
      return [...this.#repeat(session), /** @type {Action} */ ({ kind: "train", assign })];
    }
    if (event.kind === "trained" && meter.phase === "compute") {
      session.trained(event.offer, this.#now_s);
      return this.#repeat(session);
    }
    return [];
  }

  /** Make `run` the current run. A session of another is cancelled. @param {string} run @returns {Action[]} */
  #join(run) {
    if (run === this.run) return [];
    const actions = this.#end("cancelled", "another run took over");
    this.run = run;
    if (!this.#settings.needsApproval) return actions;
    this.approval = "asked";
    return [...actions, { kind: "ask", run }];
  }

  /** @param {Assign} assign @returns {Action[]} */
  #begin(assign) {
    const isKnown = assign.session === this.#session?.assign.session || this.#journal.hasEnded(assign.session);
    if (isKnown || (assign.instance !== null && assign.instance !== this.instance)) return [];
    const actions = [...this.#join(assign.run), ...this.#end("cancelled", "a newer session began")];
    const session = new OpenSession(assign, this.#settings.device, this.#now_s);
    this.#session = session;
    this.checkIns.beginSession(this.#now_s);
    const obstacle = this.#obstacleTo(session); // of which the coordinator had not heard yet
    if (obstacle) return [...actions, ...this.#end("dropped", obstacle)];
    if (usesData(assign) && assign.dataset.toLowerCase() !== (this.#settings.dataset ?? DEFAULT_DATASET)) {
      return [...actions, ...this.#end("failed", `declined: it has no dataset '${assign.dataset}'`)];
    }
    return [...actions, ...this.#repeat(session), { kind: "download", assign }];
  }

  /** @param {Release} release @param {OpenSession} session */
  #release({ verdict, detail }, session) {
    if (verdict === "timed_out") return this.#end("timed_out", session.timeoutDetail(this.#now_s));
    if (verdict !== "received") return this.#end(verdict === "rejected" ? "failed" : "cancelled", detail);
    session.meter.advance(this.#now_s);
    return this.#end("completed", detail);
  }

  /** End the open session, if there is one. @param {Outcome} outcome @param {string} detail @returns {Action[]} */
  #end(outcome, detail) {
    if (!this.#session) return [];
    const log = this.#journal.addLog(this.#session, outcome, detail, this.#now_s);
    this.#session = null;
    // After a failure, the coordinator gives the device no work until it checks in, so that is due at once.
    this.checkIns.endSession(this.#now_s + (outcome === "completed" ? SNAPSHOT_EVERY_S : 0));
    return [this.#save(), send({ kind: "log", body: log }), { kind: "halt", log }];
  }

  /** @param {Receipt} receipt */
  #settle(receipt) {
    return this.#journal.settle(receipt) ? [this.#save()] : [];
  }

  /** The obstacles that are in force. A run that the owner has not approved gets nothing. @returns {Obstacles} */
  get #availability() {
    if (this.#isStopped) return { training: STOPPED, upload: STOPPED, delivery: STOPPED };
    if (this.approval === "approved") return this.#obstacles;
    const objection = UNAPPROVED[this.approval];
    return { training: objection, upload: objection, delivery: objection };
  }

  /**
   * Make a change. If that alters the obstacles, drop a session that they stop, and check in.
   *
   * @param {() => void} change
   */
  #changeAvailability(change) {
    const before = JSON.stringify(this.#availability);
    change();
    if (JSON.stringify(this.#availability) === before) return [];
    const obstacle = this.#session && this.#obstacleTo(this.#session);
    return [...(obstacle ? this.#end("dropped", obstacle) : []), ...this.#checkIn()];
  }

  /** @param {OpenSession} session */
  #obstacleTo({ assign, offer }) {
    if (!usesData(assign)) return this.#availability.delivery;
    return offer ? this.#availability.upload : this.#availability.training;
  }

  /** Do whatever is due: end a session whose lease has run out, repeat its offer, or check in. */
  #tick() {
    const session = this.#session;
    const actions = [];
    if (session && this.#now_s >= session.deadline_s) {
      actions.push(...this.#end("timed_out", session.timeoutDetail(this.#now_s)));
    } else if (session && this.#now_s >= session.repeat_s) {
      actions.push(...this.#repeat(session));
    }
    if (this.#now_s >= this.checkIns.due_s) actions.push(...this.#checkIn({ isRepeat: true }));
    if (this.#now_s >= this.#journal.due_s) actions.push(this.#save());
    return actions;
  }

  /** Store what a kill would leave behind, and send any offer again in case it was lost. @param {OpenSession} session */
  #repeat(session) {
    session.repeat_s = this.#now_s + SNAPSHOT_EVERY_S;
    if (session.assign.final) this.checkIns.hurry(session.repeat_s);
    if (!session.offer || this.approval !== "approved") return [this.#save()];
    return [this.#save(), send({ kind: "offer", body: session.offer })];
  }

  /** Send the latest logs of other runs. A service takes them, even while it has no task, so nothing waits for an answer. */
  #otherRunsLogs() {
    const logs = this.#journal.logs.filter((log) => log.run !== this.run);
    return logs.slice(-LOGS_AT_ONCE).map((body) => send({ kind: "log", body }));
  }

  /** Send this run's logs and a hello. */
  #checkIn({ isRepeat = false } = {}) {
    const { device, capabilities, dataset = DEFAULT_DATASET, tags = [] } = this.#settings;
    const every_s = this.#session?.assign.final ? SNAPSHOT_EVERY_S : HELLO_EVERY_S;
    const hello = {
      device,
      run: this.run,
      session: this.#session?.assign.session ?? null,
      idle: this.#availability.training,
      instance: this.instance,
      capabilities,
      ...(dataset === DEFAULT_DATASET ? {} : { datasets: [dataset] }),
      ...(tags.length ? { tags } : {}),
      final: this.#final,
      is_metered: this.#availability.delivery !== "",
      serial: this.checkIns.nextSerial(this.#now_s, every_s, isRepeat),
    };
    // Logs go first: one of them may end a session that the coordinator would otherwise assign again on the hello.
    const logs = this.#journal.logs.filter((log) => log.run === this.run).slice(0, LOGS_AT_ONCE);
    return [...logs.map((body) => send({ kind: "log", body })), send({ kind: "hello", body: hello })];
  }

  /** @returns {Action} */
  #save() {
    return { kind: "save", journal: this.#journal.save(this.#session, this.#now_s) };
  }
}

/** @param {UpMessage} message @returns {Action} */
function send(message) {
  return { kind: "send", message };
}
