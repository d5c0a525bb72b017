-- Run format 5. Times are seconds on the run's clock, which stands still while no coordinator serves it.
BEGIN;

CREATE TABLE run (
    id TEXT NOT NULL,
    created_unix_s REAL NOT NULL,
    task TEXT,                           -- JSON, with every default filled in
    simulation TEXT,                     -- NULL for a real run, else a hash of the task and its files
    stop_reason TEXT,                    -- NULL until a stop rule is met
    elapsed_s REAL NOT NULL DEFAULT 0,
    server_cpu_s REAL NOT NULL DEFAULT 0,
    server_j REAL NOT NULL DEFAULT 0,
    declining_devices INTEGER,           -- of a simulation: how many devices have too few rows for a real agent to train
    revision INTEGER NOT NULL DEFAULT 0, -- rises whenever finished sessions or earlier versions are rewritten
    privacy TEXT                         -- JSON: the plan for the task's [privacy] table, once that is made
);

CREATE TABLE versions (
    version INTEGER PRIMARY KEY,         -- 0 is the bundle's initial weights
    sha256 TEXT NOT NULL,
    optimizer_sha256 TEXT NOT NULL,      -- of the checkpoint's .optimizer file; empty if there is none
    elapsed_s REAL NOT NULL,
    server_cpu_s REAL NOT NULL,
    co2e_g REAL NOT NULL,                -- of the run so far, as known at the time; reports work it out from the sessions
    updates INTEGER NOT NULL,
    examples REAL NOT NULL,
    train_loss REAL,
    metrics TEXT NOT NULL                -- JSON, from held-out data; {} if it was not scored
);

CREATE TABLE parts_state (               -- of the algorithm's parts, at the last two versions of a real run
    version INTEGER PRIMARY KEY,
    state TEXT NOT NULL                  -- JSON, with a key for each part; {"$array": [dtype, shape]} is the next array of the .optimizer file
);

CREATE TABLE sessions (
    session TEXT PRIMARY KEY,
    device TEXT NOT NULL,
    version INTEGER NOT NULL,            -- that it started from
    started_s REAL NOT NULL,
    started_unix_s REAL NOT NULL,
    ended_s REAL,                        -- when the coordinator had its update, or gave up on it
    staleness INTEGER,                   -- of an accepted update
    outcome TEXT NOT NULL DEFAULT 'running',
    detail TEXT NOT NULL DEFAULT '',
    intervention TEXT NOT NULL DEFAULT '',  -- what the coordinator shrank, capped or left out
    imputed INTEGER NOT NULL DEFAULT 1,  -- 0 once the device's own log has replaced the estimate
    device_outcome TEXT,                 -- how the session ended according to the device's log
    device_model TEXT,
    country TEXT,
    zone TEXT,                           -- the device's grid, where that is smaller than its country
    threads INTEGER,
    memory_bytes INTEGER,
    power TEXT,                          -- JSON: the watts that the device stated, and their basis
    download_s REAL DEFAULT 0,
    compute_s REAL DEFAULT 0,
    upload_s REAL DEFAULT 0,
    waiting_s REAL DEFAULT 0,
    cpu_s REAL DEFAULT 0,
    download_bytes INTEGER DEFAULT 0,
    upload_bytes INTEGER DEFAULT 0,
    examples INTEGER DEFAULT 0,
    steps INTEGER DEFAULT 0,
    batched INTEGER DEFAULT 0,           -- the rows in all its batches together, counting repeats
    stepping_s REAL DEFAULT 0,           -- the part of compute_s that was spent on training steps
    prefix_rows REAL,                    -- the rows that those took through a frozen prefix; NULL without a cache
    screen_s REAL DEFAULT 0,             -- for which a page kept the screen lit, since its previous session
    loss REAL,
    runtime TEXT DEFAULT '',             -- what really trained, such as onnx/cuda
    sensor TEXT DEFAULT '',              -- what gave the measured_ columns
    measured_download_j REAL,
    measured_compute_j REAL,
    measured_upload_j REAL,
    -- The rest is priced from the columns above, under the task's [carbon] settings.
    -- g_per_kwh is the carbon intensity. It stays when the run is priced again, unless a new time series covers it.
    download_j REAL DEFAULT 0,
    compute_j REAL DEFAULT 0,
    upload_j REAL DEFAULT 0,
    download_network_j REAL DEFAULT 0,
    upload_network_j REAL DEFAULT 0,
    measured_j REAL DEFAULT 0,           -- this and the next two split the device's energy by the source of the figure
    profile_j REAL DEFAULT 0,
    imputed_j REAL DEFAULT 0,
    energy_j REAL DEFAULT 0,
    low_j REAL DEFAULT 0,                -- low_ and high_ give the range that imputed figures leave open
    high_j REAL DEFAULT 0,
    g_per_kwh REAL DEFAULT 0,
    co2e_g REAL DEFAULT 0,
    low_g REAL DEFAULT 0,
    high_g REAL DEFAULT 0,
    from_series INTEGER DEFAULT 0,       -- 1 if g_per_kwh is from the user's time series or a live feed
    intensity_source TEXT                -- a label such as 'NESO actual' for a feed or a fallback; if NULL, from_series says all
);

CREATE TABLE devices (                   -- of a real run, as they last were
    device TEXT PRIMARY KEY,
    device_model TEXT NOT NULL,
    country TEXT,
    state TEXT NOT NULL,                 -- ready, offline, revoked, outside its window, or 'idle: ' and a reason, or 'lacks ' and capabilities
    since_unix_s REAL NOT NULL
);

CREATE TABLE presence (                  -- of a real run: each spell in which a device was online
    device TEXT NOT NULL,
    device_model TEXT NOT NULL,
    country TEXT,
    zone TEXT,
    standby TEXT,                        -- JSON: the watts that it stated for when it is idle, and their basis
    from_unix_s REAL NOT NULL,
    until_unix_s REAL                    -- NULL if it was still online at the last heartbeat
);

CREATE TABLE heartbeat (                 -- of a real run: one row, which the coordinator rewrites every few seconds
    unix_s REAL NOT NULL,
    activity TEXT NOT NULL               -- JSON: what it was doing then; see heartbeat.py
);

CREATE TABLE days (                      -- of a green schedule
    start_unix_s REAL PRIMARY KEY,
    cap INTEGER NOT NULL,                -- the schedule's limit on how many devices train at once
    devices TEXT NOT NULL                -- JSON: how many devices plan to train in each half hour
);

CREATE TABLE personal_scores (           -- of each device's models on its held-out rows, under [personal]
    device TEXT PRIMARY KEY,
    version INTEGER NOT NULL,            -- the final one
    tag TEXT NOT NULL,                   -- names that model and the settings of the fine-tuning
    count INTEGER NOT NULL,              -- of held-out labels; 0 if the device withheld its scores
    metrics TEXT NOT NULL,               -- JSON, by model: global, local and personal
    undone TEXT                          -- why it has no fine-tuned model: diverged, worse or memory
);

PRAGMA user_version = 5;
COMMIT;
