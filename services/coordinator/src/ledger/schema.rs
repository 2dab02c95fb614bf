//! The coordinator's tables. A released migration is never edited; a change is a new one at the end.

pub const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE sessions (
        id TEXT PRIMARY KEY,
        wake_at BIGINT,
        body BYTEA NOT NULL
    );
    CREATE INDEX sessions_wake ON sessions (wake_at) WHERE wake_at IS NOT NULL;

    -- The columns before `life` exist to be searched, and are all derived from those after it.
    CREATE TABLE tasks (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        session TEXT NOT NULL,
        seq BIGINT NOT NULL,
        kind TEXT NOT NULL,
        request TEXT,
        shelf BIGINT NOT NULL,
        slot BIGINT NOT NULL,
        owner TEXT NOT NULL,
        parent TEXT,
        worker TEXT,
        wake_at BIGINT,
        life TEXT NOT NULL,
        task BYTEA NOT NULL,
        facts BYTEA NOT NULL
    );
    CREATE INDEX tasks_session ON tasks (session, shelf, seq, slot);
    CREATE INDEX tasks_shelf ON tasks (shelf, tenant, seq);
    CREATE UNIQUE INDEX tasks_request ON tasks (session, request) WHERE request IS NOT NULL;
    CREATE INDEX tasks_parent ON tasks (parent) WHERE parent IS NOT NULL;
    CREATE INDEX tasks_worker ON tasks (worker, seq) WHERE worker IS NOT NULL;
    CREATE INDEX tasks_wake ON tasks (wake_at) WHERE wake_at IS NOT NULL;

    CREATE TABLE inbox (
        id TEXT PRIMARY KEY,
        session TEXT NOT NULL,
        owner TEXT NOT NULL,
        seq BIGINT NOT NULL,
        sort BIGINT NOT NULL,
        task TEXT NOT NULL,
        body BYTEA NOT NULL
    );
    CREATE INDEX inbox_owner ON inbox (session, owner, seq);

    CREATE TABLE outputs (
        task TEXT NOT NULL,
        start BIGINT NOT NULL,
        data BYTEA NOT NULL,
        PRIMARY KEY (task, start)
    );

    CREATE TABLE replies (
        session TEXT NOT NULL,
        request TEXT NOT NULL,
        wake_at BIGINT NOT NULL,
        digest BYTEA NOT NULL,
        body BYTEA NOT NULL,
        PRIMARY KEY (session, request)
    );
    CREATE INDEX replies_wake ON replies (wake_at);

    CREATE TABLE agents (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        session TEXT NOT NULL,
        seq BIGINT NOT NULL,
        parent TEXT NOT NULL,
        one_shot BIGINT NOT NULL,
        wake_at BIGINT,
        body BYTEA NOT NULL
    );
    CREATE INDEX agents_session ON agents (session, one_shot, seq);
    CREATE INDEX agents_tenant ON agents (tenant, one_shot, seq);
    CREATE INDEX agents_parent ON agents (session, parent, one_shot, seq);
    CREATE INDEX agents_wake ON agents (wake_at) WHERE wake_at IS NOT NULL;
",
    "
-- `runner` is empty where there is none, and NULL in rows of the first format until a runner has adopted them.
ALTER TABLE tasks ADD COLUMN runner TEXT;
ALTER TABLE sessions ADD COLUMN runner TEXT;
-- Its tenant, while it is open.
ALTER TABLE sessions ADD COLUMN open_in TEXT;
ALTER TABLE sessions ADD COLUMN active_at BIGINT NOT NULL DEFAULT 0;
UPDATE sessions SET open_in = 'local' WHERE wake_at IS NULL;
CREATE INDEX sessions_open ON sessions (open_in, runner) WHERE open_in IS NOT NULL;

CREATE TABLE runners (id TEXT PRIMARY KEY, tenant TEXT NOT NULL, wake_at BIGINT, body BYTEA NOT NULL);
CREATE TABLE condemned (runner TEXT NOT NULL, task TEXT NOT NULL, PRIMARY KEY (runner, task));
CREATE TABLE replicas (id TEXT PRIMARY KEY, home TEXT NOT NULL, seen_at BIGINT NOT NULL);
CREATE TABLE tokens (id TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, body BYTEA NOT NULL);
CREATE TABLE spending (tenant TEXT PRIMARY KEY, day BIGINT NOT NULL, tokens BIGINT NOT NULL);
CREATE TABLE audit (
    tenant TEXT NOT NULL,
    seq BIGINT NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (tenant, seq)
) WITHOUT ROWID;
",
    "
CREATE TABLE preparations (
    id TEXT PRIMARY KEY,
    wake_at BIGINT NOT NULL,
    abandoned BIGINT NOT NULL DEFAULT 0,
    runner TEXT NOT NULL DEFAULT '',
    origin TEXT NOT NULL DEFAULT ''
) WITHOUT ROWID;
",
];
