/** Holds the library to tests/vectors/check_ins.json. tests/agent/test_check_ins.py reads the same file. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { EMPTY_JOURNAL } from "../src/protocol/journal.js";
import { PARSERS } from "../src/protocol/messages.js";
import { SessionLogic } from "../src/protocol/session.js";

const VECTORS = JSON.parse(readFileSync(new URL("../../../tests/vectors/check_ins.json", import.meta.url), "utf8"));
const SETTINGS = { device: { threads: 2 }, instance: "me", capabilities: [], needsApproval: false, random: () => 1 };

for (const vector of VECTORS.cases) {
  test(vector.case, () => {
    const logic = new SessionLogic(SETTINGS, EMPTY_JOURNAL, 0);
    const hellos_s = [];
    const handle = (event, now_s) => {
      for (const { message } of logic.handle(event, now_s)) {
        if (message?.kind !== "hello") continue;
        hellos_s.push(now_s);
        assert.equal(message.body.serial, hellos_s.length);
      }
    };
    const waitUntil = (until_s) => {
      while (hellos_s.length > 0 && logic.wake_s <= until_s) handle({ kind: "tick" }, logic.wake_s);
    };
    for (const [now_s, kind, fields] of vector.events) {
      waitUntil(now_s);
      handle({ kind, body: PARSERS[kind]?.({ ...VECTORS.defaults[kind], ...fields }) }, now_s);
    }
    waitUntil(vector.until_s);
    assert.deepEqual(hellos_s, vector.hellos_s);
  });
}
