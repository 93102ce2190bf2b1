"""The tables of a store, as the numbered steps that build them.

Step N takes a store from version N - 1 to N. The first writer runs those that are due, in one transaction.
To change the tables, add a step, and never edit one that is released. A release's steps must make the writes
of older releases fail, also in processes that are running: each insert gives its `store_version` for that.
Readers upgrade nothing, so their queries must suit every version.

After the last step, the tables are these, each with the prefix `greenroom_`:

- `store` holds the store's version.
- `rows` and `journals` hold each conversation's commits, and its overview.
- `durable_actors` says who holds each lease, and `durable_states` holds each actor's state.
- `durable_mail` holds the inboxes, and `durable_records` each message's reply, steps and dead letter.
- `actors` holds the state of idle actors that are not durable.
- `workers`, `types` and `subscriptions` hold the live workers, the durable types and their subscriptions.
- `labels` holds actors' indexed fields and conversations' labels.
- `limits` and `shares` hold each shared limit, and who has a share of it.
- `admissions` and `waits` keep senders in order, and find deadlocks between processes.
"""

from collections.abc import Callable
from time import time as clock
from typing import Literal

from .._errors import StoreError
from ..legacy._inboxes import Statements, move_inboxes
from ._actor_states import StoredState

Dialect = Literal["sqlite", "postgres"]

IS_ASKING = "status = 'waiting' AND asking"
"""A query finds the conversations that wait for a person by index only if it has these very words."""
THIS_RELEASE = "a_newer_greenroom_has_upgraded_this_store"
"""A function that a SQLite connection must have to remove mail. Its name is for the error of one without."""


def _create_tables(dialect: Dialect) -> list[str]:
    name, blob = ("TEXT", "BLOB") if dialect == "sqlite" else ('TEXT COLLATE "C"', "BYTEA")
    return [
        f"""CREATE TABLE greenroom_journals (
            id {name} PRIMARY KEY, length BIGINT NOT NULL, checksum BIGINT NOT NULL, label TEXT NOT NULL,
            status TEXT NOT NULL, turns BIGINT NOT NULL, updated DOUBLE PRECISION NOT NULL)""",
        f"""CREATE TABLE greenroom_rows (
            id {name} NOT NULL, position BIGINT NOT NULL, data {blob} NOT NULL,
            PRIMARY KEY (id, position))""",
        f"CREATE TABLE greenroom_actors (key TEXT PRIMARY KEY, data {blob} NOT NULL)",
    ]


# Version 1 made these only when a cluster first ran.
_CLUSTER_TABLES = [
    """CREATE TABLE IF NOT EXISTS greenroom_cluster_actors (
        actor TEXT COLLATE "C" PRIMARY KEY, epoch BIGINT NOT NULL, commits BIGINT NOT NULL, state BYTEA)""",
    """CREATE TABLE IF NOT EXISTS greenroom_cluster_letters (
        actor TEXT COLLATE "C", letter TEXT COLLATE "C", part TEXT COLLATE "C", data BYTEA NOT NULL,
        written TIMESTAMPTZ NOT NULL DEFAULT now(), PRIMARY KEY (letter, actor, part))""",
    """CREATE TABLE IF NOT EXISTS greenroom_cluster_subscriptions (
        pattern TEXT COLLATE "C", agent_type TEXT, PRIMARY KEY (pattern, agent_type))""",
]


def _listing_columns(dialect: Dialect) -> list[str]:
    """A journal of version 1 has no `parent` or `overview` here until it is next written to."""
    columns = [
        f"overview {'BLOB' if dialect == 'sqlite' else 'BYTEA'}",
        "owner TEXT NOT NULL DEFAULT ''",
        "team TEXT NOT NULL DEFAULT ''",
        "parent TEXT",
        "active DOUBLE PRECISION NOT NULL DEFAULT 0",
    ]
    keys = {
        "time": "",
        "owner": "owner, ",
        "status": "status, ",
        "team": "team, ",
        "queue": "owner, status, ",
    }
    team = "substr(label, length(rtrim(label, replace(label, ':', ''))) + 1)"
    return [
        *(f"ALTER TABLE greenroom_journals ADD {column}" for column in columns),
        f"UPDATE greenroom_journals SET active = updated, team = {team}",
        *(
            f"CREATE INDEX greenroom_by_{name} ON greenroom_journals ({key}active, id)"
            for name, key in keys.items()
        ),
        "CREATE INDEX greenroom_by_parent ON greenroom_journals (parent)",
    ]


_MOVE_CLUSTER_TABLES = [
    "LOCK greenroom_cluster_actors, greenroom_cluster_letters",
    "INSERT INTO greenroom_durable_actors SELECT actor, epoch, commits, 1, 1 FROM greenroom_cluster_actors",
    """INSERT INTO greenroom_durable_states
        SELECT actor, 0, state, 1 FROM greenroom_cluster_actors WHERE state IS NOT NULL""",
    """INSERT INTO greenroom_durable_records
        SELECT actor, letter, part, data, NULL, extract(epoch FROM written), 1
        FROM greenroom_cluster_letters""",
    "DROP TABLE greenroom_cluster_actors, greenroom_cluster_letters",
]


def _durable_tables(dialect: Dialect) -> list[str]:
    is_sqlite = dialect == "sqlite"
    name, blob = ("TEXT", "BLOB") if is_sqlite else ('TEXT COLLATE "C"', "BYTEA")
    number = "INTEGER PRIMARY KEY" if is_sqlite else "BIGINT GENERATED ALWAYS AS IDENTITY"
    time, version = "DOUBLE PRECISION NOT NULL", "store_version SMALLINT NOT NULL"
    return [
        f"""CREATE TABLE greenroom_durable_actors (
            actor {name} PRIMARY KEY, epoch BIGINT NOT NULL, commits BIGINT NOT NULL,
            last_commits BIGINT NOT NULL, {version})""",
        f"""CREATE TABLE greenroom_durable_states (
            actor {name}, position BIGINT, data {blob} NOT NULL, {version}, PRIMARY KEY (actor, position))""",
        f"""CREATE TABLE greenroom_durable_records (
            actor {name}, letter {name}, part {name}, data {blob} NOT NULL, sender {name}, written {time},
            {version}, PRIMARY KEY (actor, letter, part))""",
        "CREATE INDEX greenroom_durable_by_age ON greenroom_durable_records (written)",
        "CREATE INDEX greenroom_durable_dead ON greenroom_durable_records (written) WHERE part = 'dead'",
        "CREATE INDEX greenroom_durable_blobs ON greenroom_durable_records (sender) WHERE part = 'blob'",
        f"""CREATE TABLE greenroom_durable_mail (
            number {number}, actor {name} NOT NULL, name {name} NOT NULL, letter {name} NOT NULL, due {time},
            started BOOLEAN NOT NULL, sender {name}, type {name} NOT NULL, written {time}, {version},
            data {blob} NOT NULL, UNIQUE (actor, name))""",
        "CREATE INDEX greenroom_durable_by_actor ON greenroom_durable_mail (actor, due, number)",
        "CREATE INDEX greenroom_durable_by_type ON greenroom_durable_mail (type, due, number)",
        "CREATE INDEX greenroom_durable_started ON greenroom_durable_mail (written) WHERE started",
        f"""CREATE {"" if is_sqlite else "UNLOGGED"} TABLE greenroom_durable_waits (
            actor {name}, waiter {name}, blocks TEXT NOT NULL, since {time}, expires {time},
            PRIMARY KEY (actor, waiter))""",
    ]


def _add_versions_and_locks(dialect: Dialect) -> list[str]:
    """Version 1 then fails to insert, for it lacks a column, and to delete, for it takes the head first."""
    refusal = "'A newer greenroom has upgraded this store. It deletes the rows of a journal before its head'"
    tables = ["rows", "actors"] if dialect == "sqlite" else ["rows", "actors", "cluster_subscriptions"]
    statements = [
        "CREATE TABLE greenroom_store (version INTEGER NOT NULL)",
        "INSERT INTO greenroom_store VALUES (2)",
        *(f"ALTER TABLE greenroom_{table} ADD store_version SMALLINT NOT NULL DEFAULT 1" for table in tables),
        *_listing_columns(dialect),
        *_durable_tables(dialect),
    ]
    if dialect == "sqlite":
        return [
            *statements,
            f"""CREATE TRIGGER greenroom_rows_first BEFORE DELETE ON greenroom_rows
                WHEN old.id NOT IN (SELECT id FROM greenroom_journals)
                BEGIN SELECT RAISE(ABORT, {refusal}); END""",
        ]
    return [
        *_CLUSTER_TABLES,
        *statements,
        *_MOVE_CLUSTER_TABLES,
        *(f"ALTER TABLE greenroom_{table} ALTER store_version DROP DEFAULT" for table in tables),
        f"""CREATE OR REPLACE FUNCTION greenroom_rows_first() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF NOT EXISTS (SELECT FROM greenroom_journals WHERE id = old.id) THEN RAISE {refusal}; END IF;
            RETURN NULL;
        END $$""",
        """CREATE TRIGGER greenroom_rows_first AFTER DELETE ON greenroom_rows
            FOR EACH ROW WHEN (old.position = 0) EXECUTE FUNCTION greenroom_rows_first()""",
        """CREATE TABLE greenroom_locks (
            id TEXT COLLATE "C" PRIMARY KEY, holder BIGINT NOT NULL, returns BIGINT NOT NULL DEFAULT 0)""",
    ]


def _add_leases(dialect: Dialect) -> list[str]:
    is_sqlite = dialect == "sqlite"
    name, time = "TEXT" if is_sqlite else 'TEXT COLLATE "C"', "DOUBLE PRECISION NOT NULL"
    statements = [
        f"""CREATE TABLE greenroom_workers (
            id {name} PRIMARY KEY, expires {time}, types TEXT NOT NULL, doubts BIGINT NOT NULL)""",
        f"ALTER TABLE greenroom_durable_actors ADD holder {name}",
        "ALTER TABLE greenroom_durable_actors ADD crashed BOOLEAN NOT NULL DEFAULT false",
        "ALTER TABLE greenroom_durable_actors DROP last_commits",
        "CREATE INDEX greenroom_by_holder ON greenroom_durable_actors (holder) WHERE holder IS NOT NULL",
        f"CREATE TABLE greenroom_admissions (actor {name} PRIMARY KEY, admitted BIGINT NOT NULL)",
        "DROP TABLE greenroom_durable_waits",
        f"""CREATE {"" if is_sqlite else "UNLOGGED"} TABLE greenroom_waits (
            worker {name}, actor {name}, name {name}, since {time}, blocks TEXT NOT NULL, expires {time})""",
        *_tables_of_limits(name, is_sqlite),
        # True until a journal is next written to, so that no ask from before is missed.
        "ALTER TABLE greenroom_journals ADD asking BOOLEAN NOT NULL DEFAULT true",
        *(
            f"CREATE INDEX greenroom_{index} ON greenroom_journals ({key}active, id) WHERE {IS_ASKING}"
            for index, key in (("asking", "status, "), ("asking_by_owner", "owner, status, "))
        ),
        f"""CREATE TABLE greenroom_types (
            type {name} PRIMARY KEY, indexed TEXT NOT NULL DEFAULT '', code TEXT NOT NULL DEFAULT '')""",
        *_tables_to_find_by(name, is_sqlite),
        "ALTER TABLE greenroom_store ADD may_have_old_mail BOOLEAN NOT NULL DEFAULT false",
    ]
    if is_sqlite:
        subscriptions = """CREATE TABLE greenroom_subscriptions (
            pattern TEXT, agent_type TEXT, store_version SMALLINT NOT NULL,
            PRIMARY KEY (pattern, agent_type))"""
        return [*statements, subscriptions, *_shut_out_version_2(dialect)]
    return [
        # A database that publishes its changes refuses to update or delete rows that it can't identify.
        "ALTER TABLE greenroom_store REPLICA IDENTITY FULL",
        """ALTER TABLE greenroom_durable_mail
            REPLICA IDENTITY USING INDEX greenroom_durable_mail_actor_name_key""",
        *statements,
        "DROP TABLE greenroom_locks",
        # These hold for all mail, but only a query that tests those columns implies them. By the statistics
        # of an empty table the planner would otherwise read through either index for any search.
        "DROP INDEX greenroom_durable_by_actor, greenroom_durable_by_type",
        *(
            f"""CREATE INDEX greenroom_durable_by_{key} ON greenroom_durable_mail ({key}, due, number)
            WHERE {key} IS NOT NULL AND due IS NOT NULL"""
            for key in ("actor", "type")
        ),
        "ALTER TABLE greenroom_cluster_subscriptions RENAME TO greenroom_subscriptions",
        "INSERT INTO greenroom_types (type) SELECT DISTINCT agent_type FROM greenroom_subscriptions",
        *_shut_out_version_2(dialect),
    ]


def _tables_to_find_by(name: str, is_sqlite: bool) -> list[str]:
    """Each index ends in the address, so that a page of what it finds costs the same in any store."""
    return [
        # Not indexed, since every commit sets it. It is null until a handler has done something.
        "ALTER TABLE greenroom_durable_actors ADD worked DOUBLE PRECISION",
        f"UPDATE greenroom_durable_actors SET worked = {clock()!r}",
        f"""CREATE TABLE greenroom_labels (
            actor {name}, field {name}, value {name} NOT NULL, stamp BIGINT NOT NULL,
            PRIMARY KEY (actor, field))""",
        # The condition keeps PostgreSQL from reading through this for one actor's labels.
        "CREATE INDEX greenroom_by_label ON greenroom_labels (field, value, actor)"
        + " WHERE value IS NOT NULL" * (not is_sqlite),
        "CREATE INDEX greenroom_paused ON greenroom_durable_mail (type, actor) WHERE name = '~pause'",
        "CREATE INDEX greenroom_dead_by_actor ON greenroom_durable_records (actor) WHERE part = 'dead'",
    ]


def _tables_of_limits(name: str, is_sqlite: bool) -> list[str]:
    """`_limits.py` explains them. A row of the first is only there to be locked."""
    number = "INTEGER PRIMARY KEY" if is_sqlite else "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    return [
        f"CREATE TABLE greenroom_limits (name {name} PRIMARY KEY)",
        f"""CREATE TABLE greenroom_shares (
            number {number}, id {name} NOT NULL UNIQUE, name {name} NOT NULL, per {name} NOT NULL,
            concurrent BIGINT, per_minute BIGINT, actor {name} NOT NULL, what TEXT NOT NULL, worker {name},
            asked DOUBLE PRECISION NOT NULL, granted DOUBLE PRECISION)""",
        "CREATE INDEX greenroom_shares_waiting ON greenroom_shares (name, per, number) WHERE granted IS NULL",
        """CREATE INDEX greenroom_shares_granted ON greenroom_shares (name, per, granted)
            WHERE granted IS NOT NULL""",
    ]


def _shut_out_version_2(dialect: Dialect) -> list[str]:
    """Its inserts fail by their version. It can't delete a journal, for it takes no lease.

    Its other writes to an actor name the column `commits`, but for a removal of mail on SQLite. That fails
    as it is compiled, since its connection lacks a function.
    """
    refusal = "'A newer greenroom has upgraded this store'"
    tables = ["rows", "actors", "durable_actors", "durable_states", "durable_records", "durable_mail"]
    rename = "ALTER TABLE greenroom_durable_actors RENAME commits TO last_commit"
    trigger = "CREATE TRIGGER greenroom_{0}_version BEFORE INSERT ON greenroom_{0} FOR EACH ROW {1}"
    if dialect == "sqlite":
        action = f"BEGIN SELECT RAISE(ABORT, {refusal}); END"
        return [
            rename,
            *(trigger.format(table, f"WHEN new.store_version < 3 {action}") for table in tables),
            f"""CREATE TRIGGER greenroom_journals_leased BEFORE DELETE ON greenroom_journals WHEN NOT EXISTS (
                SELECT 1 FROM greenroom_durable_actors WHERE actor = '#' || old.id AND holder IS NOT NULL
            ) {action}""",
            f"""CREATE TRIGGER greenroom_mail_removal BEFORE DELETE ON greenroom_durable_mail
                WHEN old.number < 0 BEGIN SELECT {THIS_RELEASE}(); END""",
        ]
    action = "WHEN (new.store_version < 3) EXECUTE FUNCTION greenroom_refuse_older()"
    return [
        rename,
        f"""CREATE OR REPLACE FUNCTION greenroom_refuse_older() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            RAISE {refusal};
        END $$""",
        *(trigger.format(table, action) for table in tables),
    ]


_STEPS: dict[int, Callable[[Dialect], list[str]]] = {
    1: _create_tables,
    2: _add_versions_and_locks,
    3: _add_leases,
}
VERSION = max(_STEPS)

READ_VERSION = "SELECT coalesce(max(version), 0) FROM greenroom_store"
"""For a store that has this table. Without it, one that has `greenroom_actors` is of version 1."""


def checked_version(version: int) -> int:
    """What `READ_VERSION` gave, if this release can work with it."""
    if version > VERSION:
        raise StoreError(
            f"The store is of version {version}, and this release knows up to {VERSION}. "
            "A newer greenroom has written to it, so upgrade greenroom."
        )
    if version < 2:
        raise StoreError("The store is damaged: the table greenroom_store does not give its version")
    return version


def statements_from(version: int, dialect: Dialect) -> Statements:
    """What takes a store from `version`, which is 0 if it has no tables, to `VERSION`."""
    for number in range(version + 1, VERSION + 1):
        for statement in _STEPS[number](dialect):
            yield (statement,)
    if 0 < version < 3:
        yield from move_inboxes(lambda rows: StoredState(rows).data)
        yield ("UPDATE greenroom_store SET may_have_old_mail = true",)
    if version < VERSION:
        yield (f"UPDATE greenroom_store SET version = {VERSION}",)
