/**
 * The life cycle of a browser's sessions, as a state machine without I/O.
 *
 * Theory of operation
 * -------------------
 *
 * `SessionLogic.handle(event, now_s)` takes one event and returns a list of actions. Its driver, `../device/driver.js`,
 * carries them out and feeds their results back as events. So a test can play any order of messages and failures.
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
 * 1. An offer is repeated until its release, a log until its receipt, and a hello until it is noted.
 * 2. Repeats are harmless. An assign for the current session, or for one that has ended, is ignored.
 * 3. All that must outlive the page is in one record, the *journal*, which the driver stores whole. A receipt takes its
 *    log out and adds to the totals in the same write, so it counts once. The open session is there as a log with the
 *    outcome "died". The next page delivers that log, unless the delta was finished: then it goes on with the upload,
 *    once the owner has approved the run again.
 * 4. A hello goes after the logs, so the coordinator can tell which sessions never reached the journal. Once stopped,
 *    the device takes no assign, and says so in a last hello. That closes any session which was on its way.
 *
 * @import { Assign, Call, Census, Device, Log, Noted, Offer, Outcome, Probe } from "./types.js"
 * @import { Receipt, Release, UpMessage, Usage } from "./types.js"
 */

import { CheckIns, HELLO_EVERY_S } from "./checkins.js";
import { DEFAULT_DATASET, usesData } from "./messages.js";
import { Meter } from "./meter.js";
import { asText } from "./schema.js";

const SNAPSHOT_EVERY_S = 3; // how often to store the open session's log, and to repeat its offer
const SAVE_SCREEN_EVERY_S = 20;
const LOGS_AT_ONCE = 50; // in one check-in, which keeps it within the coordinator's rate limit
const MAX_LOGS = 200; // beyond this the oldest go; they are of runs that ended before they could be delivered
const MAX_ENDED = 1000;
const STOPPED = "stopped"; // the `idle` of a last hello, which the protocol fixes
/** The `idle` of a device whose owner has not agreed to the current run. */
const UNAPPROVED = { asked: "waiting for its owner's approval", declined: "declined: its owner does not approve" };

/**
 * @typedef {{sessions: number, energy_j: number, co2e_g: number, is_imputed: boolean}} Totals
 *
 * @typedef {object} Journal
 * @property {Log[]} logs Those without a receipt, the oldest first.
 * @property {Totals} totals
 * @property {number} screen_s The time for which the screen was held on, and that is in no log yet.
 * @property {boolean} is_checked_in Whether a coordinator may have assigned a session since the last sign-off.
 * @property {{assign: Assign, offer: Offer, lease_left_s: number} | null} upload The open session, if it has a delta.
 *
 * @typedef {object} Obstacles Why the device cannot do each kind of work now, or "" if it can.
 * @property {string} training
 * @property {string} upload Sending a delta that is already finished.
 * @property {string} delivery
 *
 * @typedef {{kind: "call", body: Call}
 *   | {kind: "noted", body: Noted}
 *   | {kind: "census", body: Census}
 *   | {kind: "probe", body: Probe}
 *   | {kind: "assign", body: Assign}
 *   | {kind: "release", body: Release}
 *   | {kind: "receipt", body: Receipt}
 *   | {kind: "online" | "tick" | "stopping" | "downloaded"}
 *   | {kind: "obstacles", obstacles: Obstacles}
 *   | {kind: "approval", run: string, isApproved: boolean}
 *   | {kind: "screen", isHeld: boolean}
 *   | {kind: "model", final: string | null}
 *   | {kind: "renamed", instance: string}
 *   | {kind: "moved", size_bytes: number}
 *   | {kind: "counted", counters: Partial<Usage>}
 *   | {kind: "trained", offer: Omit<Offer, "session">}
 *   | {kind: "faulted", detail: string}} Event
 *
 * @typedef {{kind: "send", message: UpMessage}
 *   | {kind: "save", journal: Journal}
 *   | {kind: "ask", run: string}
 *   | {kind: "download" | "train", assign: Assign}
 *   | {kind: "halt", log: Log}} Action
 *
 * @typedef {{assign: Assign, meter: Meter, deadline_s: number, repeat_s: number, offer: Offer | null}} Session
 */

/** @type {Readonly<Journal>} */
export const EMPTY_JOURNAL = {
  logs: [],
  totals: { sessions: 0, energy_j: 0, co2e_g: 0, is_imputed: false },
  screen_s: 0,
  is_checked_in: false,
  upload: null,
};

/** Return whether the page that left a journal had nothing more to tell the coordinator. @param {Journal} journal */
export function isSettled({ logs, is_checked_in }) {
  return logs.length === 0 && !is_checked_in;
}

export class SessionLogic {
  /** The run that the coordinator last named. @type {string | null} */
  run = null;
  /** What the owner has said of that run. @type {"approved" | "asked" | "declined"} */
  approval = "approved";

  #settings;
  #logs;
  /** The sessions that have ended, to recognise a late repeat of an assign. */
  #ended;
  /** @type {Session | null} */
  #session = null;
  /** @type {Obstacles} */
  #obstacles = { training: "", upload: "", delivery: "" };
  /** @type {string | null} */
  #final = null;
  #screen_s;
  #saved_s;
  #holdsScreen = false;
  #isCheckedIn;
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
   * @param {Journal} journal What the last page left.
   * @param {number} now_s
   */
  constructor(settings, journal, now_s) {
    this.#settings = settings;
    this.#now_s = this.#saved_s = now_s;
    this.checkIns = new CheckIns(settings.random);
    this.#logs = new Map(journal.logs.map((log) => [log.session, log]));
    this.#screen_s = journal.screen_s;
    this.#isCheckedIn = journal.is_checked_in;
    this.instance = settings.instance;
    this.totals = journal.totals;
    const snapshot = journal.upload && this.#logs.get(journal.upload.assign.session);
    if (journal.upload && snapshot) {
      const { assign, offer, lease_left_s } = journal.upload;
      const meter = new Meter("upload", snapshot.device.threads, now_s, snapshot.usage);
      this.#session = { assign, offer, meter, deadline_s: now_s + lease_left_s, repeat_s: now_s };
      this.#screen_s += snapshot.usage.screen_s;
      this.#logs.delete(assign.session);
      this.run = assign.run;
      this.checkIns.beginSession(now_s);
      if (settings.needsApproval) this.approval = "asked";
    }
    this.#ended = [...this.#logs.keys()];
  }

  /** When the next tick is needed. */
  get wake_s() {
    const { deadline_s = Infinity, repeat_s = Infinity } = this.#session ?? {};
    return Math.min(this.checkIns.due_s, this.#screenSave_s, deadline_s, repeat_s);
  }

  /** When the time for which the screen has been held on must be stored next. */
  get #screenSave_s() {
    return this.#holdsScreen ? this.#saved_s + SAVE_SCREEN_EVERY_S : Infinity;
  }

  /** Whether a stop should wait: for a receipt, or for the run's name, without which nothing can be settled. */
  get awaitsAnswer() {
    if (this.run === null) return this.#logs.size > 0 || this.#isCheckedIn;
    return this.#awaitsReceipt;
  }

  /** Whether a log of the current run has had no receipt yet. */
  get #awaitsReceipt() {
    return [...this.#logs.values()].some((log) => log.run === this.run);
  }

  /** The phase of the open session, or null. */
  get phase() {
    return this.#session?.meter.phase ?? null;
  }

  /** Take one event, and return the actions to carry out, in order. @param {Event} event @param {number} now_s */
  handle(event, now_s) {
    if (this.#holdsScreen) this.#screen_s += now_s - this.#now_s;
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
        this.#isCheckedIn = true;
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
        this.#holdsScreen = event.isHeld;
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
    if (this.run !== null) this.#isCheckedIn = false;
    return [this.#save(), ...this.#otherRunsLogs(), ...this.#checkIn(), send({ kind: "bye", body: {} })];
  }

  /** Any event that matches nothing here is a repeat, or out of date. @param {Event} event @param {Session} session */
  #handleInSession(event, session) {
    const { assign, meter } = session;
    if (event.kind === "counted") meter.count(event.counters);
    if (event.kind === "faulted") return this.#end("failed", event.detail);
    if (event.kind === "release" && event.body.session === assign.session) return this.#release(event.body, session);
    if (event.kind === "moved") {
      meter.moved(event.size_bytes, this.#now_s);
      this.#renewDelivery(session);
    }
    if (event.kind === "downloaded" && meter.phase === "download") {
      meter.advance(this.#now_s, "compute");
      this.#renewDelivery(session);
      return [...this.#repeat(session), /** @type {Action} */ ({ kind: "train", assign })];
    }
    if (event.kind === "trained" && meter.phase === "compute") {
      meter.advance(this.#now_s, "upload");
      this.#renewDelivery(session);
      session.offer = { session: assign.session, ...(assign.privacy ? { delta: event.offer.delta } : event.offer) };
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
    const isKnown = assign.session === this.#session?.assign.session || this.#ended.includes(assign.session);
    if (isKnown || (assign.instance !== null && assign.instance !== this.instance)) return [];
    const actions = [...this.#join(assign.run), ...this.#end("cancelled", "a newer session began")];
    const meter = new Meter("download", this.#settings.device.threads, this.#now_s);
    const session = { assign, meter, offer: null, deadline_s: this.#now_s + assign.lease_s, repeat_s: this.#now_s };
    this.#session = session;
    this.checkIns.beginSession(this.#now_s);
    const obstacle = this.#obstacleTo(session); // of which the coordinator had not heard yet
    if (obstacle) return [...actions, ...this.#end("dropped", obstacle)];
    if (usesData(assign) && assign.dataset.toLowerCase() !== (this.#settings.dataset ?? DEFAULT_DATASET)) {
      return [...actions, ...this.#end("failed", `declined: it has no dataset '${assign.dataset}'`)];
    }
    return [...actions, ...this.#repeat(session), { kind: "download", assign }];
  }

  /** @param {Release} release @param {Session} session */
  #release({ verdict, detail }, session) {
    if (verdict === "timed_out") return this.#end("timed_out", this.#timeoutDetail(session));
    if (verdict !== "received") return this.#end(verdict === "rejected" ? "failed" : "cancelled", detail);
    session.meter.advance(this.#now_s);
    if (!session.assign.final && !session.assign.only_scores) {
      this.totals = { ...this.totals, sessions: this.totals.sessions + 1 };
    }
    return this.#end("completed", detail);
  }

  /** End the open session, if there is one. @param {Outcome} outcome @param {string} detail @returns {Action[]} */
  #end(outcome, detail) {
    if (!this.#session) return [];
    const log = this.#log(this.#session, outcome, detail);
    this.#session = null;
    this.#screen_s = 0;
    this.#ended = [...this.#ended.slice(-MAX_ENDED), log.session];
    this.#logs.set(log.session, log);
    if (this.#logs.size > MAX_LOGS) this.#logs.delete([...this.#logs.keys()][0]);
    // After a failure, the coordinator gives the device no work until it checks in, so that is due at once.
    this.checkIns.endSession(this.#now_s + (outcome === "completed" ? SNAPSHOT_EVERY_S : 0));
    return [this.#save(), send({ kind: "log", body: log }), { kind: "halt", log }];
  }

  /** Delete the log that a receipt is for, and add its cost to the totals. @param {Receipt} receipt */
  #settle({ session, energy_j, co2e_g, is_imputed }) {
    if (!this.#logs.delete(session)) return [];
    this.totals = {
      sessions: this.totals.sessions,
      energy_j: this.totals.energy_j + (energy_j ?? 0),
      co2e_g: this.totals.co2e_g + (co2e_g ?? 0),
      is_imputed: this.totals.is_imputed || is_imputed === true,
    };
    return [this.#save()];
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

  /** @param {Session} session */
  #obstacleTo({ assign, offer }) {
    if (!usesData(assign)) return this.#availability.delivery;
    return offer ? this.#availability.upload : this.#availability.training;
  }

  /** @param {Session} session */
  #renewDelivery(session) {
    if (session.assign.final) session.deadline_s = this.#now_s + session.assign.lease_s;
  }

  /** Do whatever is due: end a session whose lease has run out, repeat its offer, or check in. */
  #tick() {
    const session = this.#session;
    const actions = [];
    if (session && this.#now_s >= session.deadline_s) {
      actions.push(...this.#end("timed_out", this.#timeoutDetail(session)));
    } else if (session && this.#now_s >= session.repeat_s) {
      actions.push(...this.#repeat(session));
    }
    if (this.#now_s >= this.checkIns.due_s) actions.push(...this.#checkIn({ isRepeat: true }));
    if (this.#now_s >= this.#screenSave_s) actions.push(this.#save());
    return actions;
  }

  /** Store what a kill would leave behind, and send any offer again in case it was lost. @param {Session} session */
  #repeat(session) {
    session.repeat_s = this.#now_s + SNAPSHOT_EVERY_S;
    if (session.assign.final) this.checkIns.hurry(session.repeat_s);
    if (!session.offer || this.approval !== "approved") return [this.#save()];
    return [this.#save(), send({ kind: "offer", body: session.offer })];
  }

  /** Send the latest logs of other runs. A service takes them, even while it has no task, so nothing waits for an answer. */
  #otherRunsLogs() {
    const logs = [...this.#logs.values()].filter((log) => log.run !== this.run);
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
    const logs = [...this.#logs.values()].filter((log) => log.run === this.run).slice(0, LOGS_AT_ONCE);
    return [...logs.map((body) => send({ kind: "log", body })), send({ kind: "hello", body: hello })];
  }

  /** @returns {Action} */
  #save() {
    this.#saved_s = this.#now_s;
    /** @type {Journal} */
    const journal = {
      logs: [...this.#logs.values()],
      totals: this.totals,
      screen_s: this.#screen_s,
      is_checked_in: this.#isCheckedIn,
      upload: null,
    };
    if (this.#session) {
      const { assign, offer, deadline_s } = this.#session;
      journal.logs.push(this.#log(this.#session, "died", "the page was closed"));
      journal.screen_s = 0;
      journal.upload = offer && { assign, offer, lease_left_s: deadline_s - this.#now_s };
    }
    return { kind: "save", journal };
  }

  /** @param {Session} session @param {Outcome} outcome @param {string} detail @returns {Log} */
  #log({ assign, meter }, outcome, detail) {
    const usage = { ...meter.read(this.#now_s), screen_s: this.#screen_s };
    // Under privacy terms, no figure that comes from the data is sent.
    if (assign.privacy) Object.assign(usage, { examples: 0, steps: 0, batched: 0, loss: null, prefix_rows: null });
    const { device } = this.#settings;
    return { run: assign.run, session: assign.session, device, usage, outcome, detail: asText(detail) };
  }

  /** Say in which phase the lease ended, and how far that had got. @param {Session} session */
  #timeoutDetail({ assign, meter, offer }) {
    const { download_bytes, upload_bytes, steps } = meter.read(this.#now_s);
    if (assign.final && meter.phase !== "compute") {
      return `the final model's delivery stalled, after ${megabytes(download_bytes)} MB`;
    }
    let where = `the download, after ${megabytes(download_bytes)} MB`;
    if (offer) {
      const total_bytes = offer.delta.size_bytes;
      where = `the upload, after ${megabytes(Math.min(upload_bytes, total_bytes))} of ${megabytes(total_bytes)} MB`;
    } else if (meter.phase === "compute") {
      where = assign.privacy ? "training" : `training, after ${steps} steps`;
    }
    return `the lease ended during ${where}; server.session_timeout_s sets its length`;
  }
}

/** @param {UpMessage} message @returns {Action} */
function send(message) {
  return { kind: "send", message };
}

/** @param {number} size_bytes */
function megabytes(size_bytes) {
  return (size_bytes / 1e6).toFixed(2);
}
