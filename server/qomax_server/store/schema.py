"""The current schema. The `qomax_` prefix lets the tables share a database with other programs."""

from qomax_server.store.base import Connection

STATEMENTS = (
    "CREATE TABLE qomax_schema (version BIGINT NOT NULL)",
    # Deletion sets `study_name` to NULL at once, and removes the rows in the background.
    # `prune_time` is the time of the last pruning, or else of the study's creation.
    """CREATE TABLE qomax_studies (
        id BIGINT PRIMARY KEY,
        study_name TEXT CONSTRAINT qomax_studies_name_key UNIQUE,
        sequence BIGINT NOT NULL,
        updated DOUBLE PRECISION NOT NULL,
        summary {blob} NOT NULL,
        finish_time DOUBLE PRECISION,
        prune_time DOUBLE PRECISION NOT NULL DEFAULT 0,
        pruned_sequence BIGINT NOT NULL DEFAULT 0
    )""",
    """CREATE INDEX qomax_timed_studies ON qomax_studies (finish_time)
       WHERE finish_time IS NOT NULL""",
    # Separate from `qomax_studies`, whose row every commit rewrites.
    "CREATE TABLE qomax_settings (study_id BIGINT PRIMARY KEY, body {blob} NOT NULL)",
    "CREATE TABLE qomax_arm_tables (study_id BIGINT PRIMARY KEY, body {blob} NOT NULL)",
    "CREATE TABLE qomax_snapshots (study_id BIGINT PRIMARY KEY, body {blob} NOT NULL)",
    # The journal: one row per commit. This table and the next can have large rows, so they are not
    # clustered: SQLite would read every large row that a search compares, for any study.
    """CREATE TABLE qomax_changes (
        study_id BIGINT NOT NULL,
        sequence BIGINT NOT NULL,
        body {blob} NOT NULL,
        PRIMARY KEY (study_id, sequence)
    )""",
    # The longest columns are last, because SQLite reads a row up to the column that it needs.
    """CREATE TABLE qomax_trials (
        study_id BIGINT NOT NULL,
        number BIGINT NOT NULL,
        id TEXT NOT NULL,
        arm INTEGER NOT NULL,
        seed INTEGER,
        started DOUBLE PRECISION NOT NULL,
        deadline DOUBLE PRECISION,
        lease DOUBLE PRECISION NOT NULL,
        state TEXT NOT NULL DEFAULT 'open',
        reward DOUBLE PRECISION,
        worker TEXT NOT NULL,
        finished DOUBLE PRECISION,
        cost DOUBLE PRECISION,
        source_id TEXT NOT NULL DEFAULT '',
        reason TEXT NOT NULL DEFAULT '',
        params TEXT DEFAULT '',
        metadata TEXT NOT NULL DEFAULT '',
        PRIMARY KEY (study_id, number)
    )""",
    "CREATE INDEX qomax_open_trials ON qomax_trials (deadline) WHERE deadline IS NOT NULL",
    "CREATE INDEX qomax_voided_trials ON qomax_trials (study_id, number) WHERE state = 'voided'",
    """CREATE TABLE qomax_events (
        study_id BIGINT NOT NULL,
        sequence BIGINT NOT NULL,
        kind TEXT NOT NULL,
        time DOUBLE PRECISION NOT NULL,
        trials BIGINT NOT NULL,
        arm INTEGER,
        trial_id TEXT NOT NULL,
        reward DOUBLE PRECISION,
        host TEXT,
        reason TEXT NOT NULL DEFAULT '',
        PRIMARY KEY (study_id, sequence)
    ) {clustered}""",
    # Idempotency keys, with the range of trial numbers assigned to each. The prefix of `name` is
    # n: for a NextArm request id, k: for a trial key, u: for an update, i: for an imported id and
    # e: for an enqueued trial.
    """CREATE TABLE qomax_receipts (
        study_id BIGINT NOT NULL,
        name TEXT NOT NULL,
        start BIGINT NOT NULL,
        stop BIGINT NOT NULL,
        created DOUBLE PRECISION NOT NULL DEFAULT 0,
        PRIMARY KEY (study_id, name)
    ) {clustered}""",
)

STUDY_TABLES = frozendict(
    qomax_trials="number",
    qomax_changes="sequence",
    qomax_events="sequence",
    qomax_receipts="name",
    qomax_snapshots="study_id",
    qomax_arm_tables="study_id",
    qomax_settings="study_id",
)
"""Each table with a `study_id` column, and the column that orders the rows of one study."""


async def probe_write(db: Connection) -> None:
    """Perform a write that leaves the database unchanged."""
    await db.execute("UPDATE qomax_schema SET version = -version")
    await db.execute("UPDATE qomax_schema SET version = -version")
