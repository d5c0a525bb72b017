import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { EMPTY_JOURNAL, isSettled } from "../src/protocol/journal.js";
import { parseAssign } from "../src/protocol/messages.js";
import { SessionLogic } from "../src/protocol/session.js";

const REF = { sha256: "ab".repeat(32), size_bytes: 2e6 };
const NONE = { training: "", upload: "", delivery: "" };
const HIDDEN = { ...NONE, training: "hidden" };
const METERED = { training: "metered", upload: "metered", delivery: "metered" };
const TRAINED = { kind: "trained", offer: { delta: REF, examples: 48, steps: 3, rows: 60, loss: 0.5 } };
const COUNTED = { kind: "counted", counters: { examples: 48, steps: 3, batched: 48, loss: 0.5 } };
const DOWNLOADED = { kind: "downloaded" };

const call = (run = "run") => ({ kind: "call", body: { run } });
const release = (session, verdict = "received") => ({ kind: "release", body: { session, verdict, detail: "" } });
const receipt = (session) => ({ kind: "receipt", body: { session, energy_j: 2, co2e_g: 1, is_imputed: true } });
const obstacles = (found) => ({ kind: "obstacles", obstacles: found });
function assign(session, fields = {}) {
  const given = { run: "run", session, version: 0, manifest: REF, weights: REF, recipe: {}, seed: 0, lease_s: 60 };
  return { kind: "assign", body: parseAssign({ ...given, ...fields }) };
}

/** The logic with a clock and a stored journal. It notes all that is sent. */
class Page {
  now_s = 0;
  journal = EMPTY_JOURNAL;
  actions = [];

  constructor(needsApproval = false) {
    this.settings = { device: { threads: 2 }, instance: "me", capabilities: [], needsApproval, random: () => 1 };
    this.reload();
  }

  reload() {
    this.logic = new SessionLogic(this.settings, this.journal, this.now_s);
    return this;
  }

  /** Handle events. A number lets so many seconds pass. */
  play(...steps) {
    for (const step of steps) {
      if (typeof step === "number") {
        const until_s = this.now_s + step;
        while (this.logic.wake_s <= until_s) {
          this.now_s = Math.max(this.now_s, this.logic.wake_s);
          this.play({ kind: "tick" });
          assert.ok(this.logic.wake_s > this.now_s, "a tick leaves something due");
        }
        this.now_s = until_s;
        continue;
      }
      for (const action of this.logic.handle(step, this.now_s)) {
        if (action.kind === "save") this.journal = structuredClone(action.journal);
        else this.actions.push({ ...action, at_s: this.now_s });
      }
    }
    return this;
  }

  done(kind) {
    return this.actions.filter((action) => action.kind === kind);
  }

  sent(kind) {
    return this.done("send").flatMap(({ message }) => (message.kind === kind ? [message.body] : []));
  }
}

test("a session's log has the time of each phase, and is repeated until its receipt", () => {
  const moved = { kind: "moved", size_bytes: 100 };
  const page = new Page().play(call(), assign("a"), 1, moved, 25, moved, DOWNLOADED, 4, COUNTED, TRAINED, 2, moved, 5);
  assert.equal(page.sent("offer").length, 3);
  const { outcome, usage } = page.play(release("a")).sent("log")[0];
  const { download_s, waiting_s, compute_s, cpu_s, upload_s, download_bytes, upload_bytes, steps } = usage;
  assert.deepEqual([outcome, download_s, waiting_s, compute_s, cpu_s, upload_s], ["completed", 1.5, 24.5, 4, 8, 7]);
  assert.deepEqual([download_bytes, upload_bytes, steps], [200, 100, 3]);
  assert.equal(page.play(23).sent("log").length, 3);
  assert.equal(page.play(receipt("a"), 60).sent("log").length, 3);
  assert.deepEqual(page.journal.totals, { sessions: 1, energy_j: 2, co2e_g: 1, is_imputed: true });
});

for (const [outcome, detail, ...steps] of [
  ["failed", /^$/, release("a", "rejected")],
  ["failed", /^bad data$/, { kind: "faulted", detail: "bad\n data" }],
  ["cancelled", /^$/, release("a", "discarded")],
  ["cancelled", /newer session/, assign("b")],
  ["cancelled", /another run/, call("other")],
  ["timed_out", /download, after 0.00 MB/, 60],
  ["timed_out", /training, after 3 steps/, DOWNLOADED, COUNTED, release("a", "timed_out")],
  ["timed_out", /upload, after 0.00 of 2.00 MB/, DOWNLOADED, TRAINED, 60],
  ["dropped", /hidden/, DOWNLOADED, obstacles(HIDDEN)],
  ["dropped", /metered/, DOWNLOADED, TRAINED, obstacles(METERED)],
  ["dropped", /stopped/, { kind: "stopping" }],
  ["completed", /^$/, DOWNLOADED, TRAINED, obstacles(HIDDEN), release("a")],
]) {
  test(`a session ends as ${outcome}, with the detail ${detail}`, () => {
    const [log] = new Page().play(call(), assign("a"), ...steps).sent("log");
    assert.equal(log.outcome, outcome);
    assert.match(log.detail, detail);
  });
}

test("an assign is ignored if it is for another instance, is under way or has ended", () => {
  const page = new Page().play(assign("b", { instance: "other" }), assign("a"), assign("a"), release("a", "failed"));
  page.play(receipt("a"), assign("a"));
  assert.deepEqual(
    page.done("download").map((action) => action.assign.session),
    ["a"],
  );
});

test("a reload during training leaves a log of the last snapshot, which goes before the hello", () => {
  const page = new Page().play(call(), assign("a"), DOWNLOADED, 7).reload().play(call(), assign("a"));
  const [log, hello] = page.actions.slice(-2).map((action) => action.message.body);
  assert.deepEqual([log.outcome, log.usage.compute_s, hello.session], ["died", 6, null]);
});

test("a reload during the upload goes on with it, and keeps the usage", () => {
  const page = new Page().play(call(), assign("a"), DOWNLOADED, 7, COUNTED, TRAINED).reload();
  page.play({ kind: "online" }, call(), 1, release("a"));
  assert.deepEqual(page.sent("offer")[1], page.sent("offer")[0]);
  assert.deepEqual(
    page.sent("log").map(({ outcome, usage }) => [outcome, usage.compute_s, usage.steps]),
    [["completed", 7, 3]],
  );
});

test("a stop ends with the logs, a last hello and a bye, and no assign is taken after it", () => {
  const page = new Page().play(call(), assign("a"), { kind: "stopping" }, assign("b"), obstacles(HIDDEN));
  const [log, hello, bye] = page.actions.slice(-3).map((action) => action.message);
  assert.deepEqual([log.body.session, hello.body.idle, hello.body.session, bye.kind], ["a", "stopped", null, "bye"]);
  assert.equal(page.done("download").length, 1);
});

test("a stop that comes before the connection still settles the last page's logs", () => {
  const page = new Page(true).play(assign("a")).reload().play({ kind: "stopping" });
  page.actions = [];
  assert.ok(page.logic.awaitsAnswer);
  page.play({ kind: "online" }, call(), receipt("a"));
  const kinds = page.actions.map((action) => action.message?.kind);
  assert.deepEqual(kinds, ["log", "hello", "bye", "log", "hello", "bye"]);
  assert.deepEqual([page.logic.awaitsAnswer, page.journal.totals.energy_j], [false, 2]);
});

test("a page that was closed without a session still leaves a sign-off to be made", () => {
  const page = new Page().play(call()).reload().play({ kind: "stopping" });
  assert.deepEqual([page.logic.awaitsAnswer, isSettled(page.journal)], [true, false]);
  page.play({ kind: "online" }, call());
  assert.deepEqual([page.logic.awaitsAnswer, isSettled(page.journal)], [false, true]);
});

test("a delivery goes on while idle, checks in every 3 s, and lasts while it makes progress", () => {
  const page = new Page().play(call(), obstacles(HIDDEN), assign("a", { final: "model" }));
  page.play(50, { kind: "moved", size_bytes: 1 }, 59);
  assert.equal(page.sent("log").length, 0);
  assert.ok(page.sent("hello").length > 109 / 3);
  assert.match(page.play(1).sent("log")[0].detail, /delivery stalled/);
});

test("a run gets no work and no delivery until it is approved", () => {
  const page = new Page(true).play(call(), { kind: "approval", run: "old", isApproved: true }, assign("a"));
  page.play({ kind: "approval", run: "run", isApproved: false }, assign("b", { final: "model" }));
  assert.equal(page.done("download").length, 0);
  assert.match(page.sent("hello").at(-1).idle, /^declined: /);
  page.play({ kind: "approval", run: "run", isApproved: true }, assign("c"), assign("d", { run: "next" }));
  assert.deepEqual([page.done("download").length, page.done("ask").map(({ run }) => run)], [1, ["run", "next"]]);
});

test("after a reload, neither a finished delta nor a new session goes ahead until the run is approved again", () => {
  const approval = (isApproved) => ({ kind: "approval", run: "run", isApproved });
  const reloaded = () => {
    const page = new Page(true).play(call(), approval(true), assign("a"), DOWNLOADED, TRAINED).reload();
    page.actions = [];
    return page.play({ kind: "online" }, obstacles(HIDDEN), call(), 10);
  };
  assert.deepEqual(reloaded().sent("offer"), []);
  assert.equal(reloaded().play(approval(true), 0).sent("offer").length, 1);
  assert.equal(reloaded().play(approval(false)).sent("log")[0].outcome, "dropped");
  assert.deepEqual(reloaded().play(obstacles(NONE), assign("b")).done("download"), []);
});

test("under privacy terms, no figure from the data is sent or stored", () => {
  const page = new Page().play(call(), assign("a", { privacy: { clip_norm: 1 } }), DOWNLOADED, COUNTED, TRAINED);
  assert.deepEqual(page.sent("offer"), [{ session: "a", delta: REF }]);
  for (const { usage } of [...page.journal.logs, ...page.play(60).sent("log")]) {
    assert.deepEqual([usage.examples, usage.steps, usage.batched, usage.loss], [0, 0, 0, null]);
  }
});

test("whatever is lost, repeated or reordered, and across reloads, each session is logged and counted once", () => {
  const session = fc.constantFrom(..."abcdef");
  const step = fc.oneof(
    session.map((name) => assign(name, name === "f" ? { final: "model" } : {})),
    fc.tuple(session, fc.constantFrom("received", "rejected", "timed_out", "unknown")).map((is) => release(...is)),
    session.map(receipt),
    fc.constantFrom(DOWNLOADED, TRAINED),
    fc.constantFrom(DOWNLOADED, TRAINED, COUNTED, { kind: "online" }, { kind: "faulted", detail: "" }, call()),
    fc.constantFrom(NONE, NONE, HIDDEN, METERED).map(obstacles),
    fc.constantFrom(0.25, 1, 4, 30, "reload"),
  );
  const property = fc.property(fc.array(step, { maxLength: 80, size: "max" }), (steps) => {
    const hold = { kind: "screen", isHeld: true };
    const page = new Page().play(call(), hold);
    // An assign names its instance, so one that reached an earlier page cannot be taken again.
    const [assigned, spent] = [new Set(), new Set()];
    let reloads = 0;
    for (const next of steps) {
      if (next === "reload") {
        for (const name of assigned) spent.add(name);
        page.reload().play(hold, call());
        reloads += 1;
      } else if (next.kind !== "assign" || !spent.has(next.body.session)) {
        if (next.kind === "assign") assigned.add(next.body.session);
        page.play(next);
      }
    }
    page.play(100, ...[...assigned, ...assigned].map(receipt));

    const logs = new Map(page.sent("log").map((log) => [log.session, log]));
    assert.deepEqual([...logs.keys()].sort(), [...assigned].sort());
    for (const log of page.sent("log")) assert.deepEqual(log, logs.get(log.session));
    assert.deepEqual([page.journal.logs, page.journal.upload], [[], null]);
    assert.equal(page.journal.totals.energy_j, 2 * assigned.size);
    const trained = [...logs.values()].filter((log) => log.outcome === "completed" && log.session !== "f");
    assert.equal(page.journal.totals.sessions, trained.length);
    for (const kind of ["download", "train"]) {
      assert.equal(new Set(page.done(kind).map((action) => action.assign.session)).size, page.done(kind).length);
    }
    const hellos_s = page.done("send").flatMap(({ message, at_s }) => (message.kind === "hello" ? [at_s] : []));
    assert.ok(hellos_s.every((at_s, index) => at_s - (hellos_s[index - 1] ?? 0) <= 20));

    // The lit screen is never counted twice, and a reload loses at most the time since the last check-in.
    page.play({ kind: "stopping" });
    const screen_s = [...logs.values()].reduce((sum, log) => sum + log.usage.screen_s, page.journal.screen_s);
    assert.ok(screen_s <= page.now_s && screen_s >= page.now_s - 20 * reloads, `${screen_s} of ${page.now_s} s`);
  });
  fc.assert(property, { seed: 1, numRuns: 500 });
});

test("the log of a run that the browser has left is sent again at each call, until its receipt", () => {
  const page = new Page().play(call(), assign("s"), call("next"));
  const logs = (...steps) => {
    page.actions = [];
    return page
      .play(...steps)
      .done("send")
      .filter(({ message }) => message.kind === "log");
  };
  page.reload();
  assert.equal(logs({ kind: "online" }).length, 1); // a service without a task calls nobody
  assert.equal(logs(call("next")).length, 1);
  assert.equal(logs(60).length, 0);
  assert.equal(logs(receipt("s"), call("next")).length, 0);
});

test("a session on another dataset fails before any download", () => {
  const page = new Page();
  page.settings.dataset = "photos";
  page.reload().play(call(), assign("a"), assign("b", { dataset: "texts" }), assign("c", { dataset: "Photos" }));
  const [begun, ...others] = page.done("download");
  assert.deepEqual([begun.assign.session, others], ["c", []]);
  assert.deepEqual(page.sent("log")[0].detail, "declined: it has no dataset 'default'");
});

test("a quiet browser checks in when it has lost its final model", () => {
  const page = new Page().play({ kind: "model", final: "kept" }, call());
  const { serial } = page.sent("hello").at(-1);
  page.play({ kind: "noted", body: { instance: "me", serial, census: "c", delay_s: 0, refresh_s: 900 } }, 60);
  assert.equal(page.sent("hello").at(-1).serial, serial);
  assert.equal(page.play({ kind: "model", final: null }, 3).sent("hello").at(-1).final, null);
});
