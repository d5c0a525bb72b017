-- Inventory format 1. Two processes may create it at once.
BEGIN IMMEDIATE;

CREATE TABLE IF NOT EXISTS starts (      -- of the service; the latest has the highest rowid
    start INTEGER NOT NULL UNIQUE,       -- a random number
    alive_unix_s REAL NOT NULL           -- when it last had its broker; rewritten every few seconds
);

CREATE TABLE IF NOT EXISTS devices (     -- that have checked in, been enrolled, or had a session
    name TEXT PRIMARY KEY,
    description TEXT,                    -- JSON, from its last check-in: version, hardware, datasets and tags
    state TEXT,                          -- as the dispatcher last reported it
    contact_unix_s REAL,                 -- when that was
    start INTEGER,                       -- of the service that has it online, or had when it ended; NULL once it has left
    enrolment TEXT,                      -- 'enrolled', 'revoked', or NULL if the fleet's register lacks it
    certificate_expires_unix_s INTEGER
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS runs (        -- each run's totals, with the server's part, even if its folder is gone
    run TEXT PRIMARY KEY,                -- its id, which a copy of its folder shares
    task TEXT NOT NULL,
    sessions INTEGER NOT NULL,
    energy_j REAL NOT NULL,
    co2e_g REAL NOT NULL
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS costs (       -- of a device's sessions in one of those runs
    device TEXT NOT NULL,
    run TEXT NOT NULL,
    sessions INTEGER NOT NULL,
    energy_j REAL NOT NULL,
    co2e_g REAL NOT NULL,
    PRIMARY KEY (device, run)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS costs_by_run ON costs (run);

CREATE TABLE IF NOT EXISTS aggregators ( -- that the latest start of the service has heard from, and that have not left
    name TEXT PRIMARY KEY,
    machine TEXT,                        -- its model; NULL for one that the service runs itself
    sessions INTEGER NOT NULL,           -- that are open, of at most `capacity`
    capacity INTEGER NOT NULL,
    fault TEXT NOT NULL,
    heard_unix_s REAL NOT NULL
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS keepers (     -- that any run has named; they are enrolled like devices
    name TEXT PRIMARY KEY
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS sources (     -- the runs and the register, as they were when last copied
    name TEXT PRIMARY KEY,
    stamp TEXT NOT NULL
) WITHOUT ROWID;

PRAGMA user_version = 1;
COMMIT;
