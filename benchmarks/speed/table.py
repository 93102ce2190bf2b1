"""What is measured, and against which target."""

from dataclasses import dataclass, field

US, AUTOGEN = "greenroom", "AutoGen"
PEERS = {AUTOGEN, "DBOS", "LangGraph", "pykka", "Restate", "xoscar"}
RELEASE, RELEASE_COMMIT = "greenroom 0.2.0", "06114ee"
NOTES = {"Restate": " (its callers pay for HTTP)"}
STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}
FLAT = 1.25  # the most that a cost may grow and still count as the same


@dataclass
class Versus:
    """greenroom's figure beside each peer's. `targets` says how many times better it should be."""

    title: str
    figure: str
    unit: str
    targets: dict[str, float | None]
    more_is_better: bool = False
    limit: float | None = None  # a target for the figure itself
    peers_figure: str | None = None  # if it is not the same one


@dataclass
class Limit:
    """A figure of greenroom's alone, which should not pass `limit`."""

    title: str
    figure: str
    unit: str
    limit: float | None
    side: str = US


@dataclass
class Flat:
    """A cost that should be the same on the side `large` as on the side `small`."""

    title: str
    figure: str
    unit: str


@dataclass
class Ratio:
    """A figure of greenroom's, as a multiple of the figure `base`."""

    title: str
    figure: str
    base: str
    unit: str
    target: float
    more_is_better: bool = False
    side: str = US
    base_side: str = US


@dataclass
class Bench:
    """`sides` gives the workload of each process. The first of several rounds is a warm-up."""

    rows: list[Versus | Limit | Flat | Ratio]
    sides: dict[str, str] = field(default_factory=dict)
    rounds: int = 8
    needs_postgres: bool = False


BACKLOGS = {
    f"{store}{', analyzed while empty' * analyzed}": (name, analyzed)
    for name, store in STORES.items()
    for analyzed in (0, 1)
}

BENCHES = {
    "request": Bench(
        [Versus("Request and reply", "cpu", "µs", {AUTOGEN: 25, "pykka": None, "xoscar": None})],
        {
            US: "on_actors.requests 20000",
            AUTOGEN: "on_actors.requests 1000",
            "pykka": "on_pykka.requests 5000",
            "xoscar": "on_xoscar.requests 20000",
        },
        rounds=12,
    ),
    "callers": Bench(
        [Versus("A request, 50 callers on one actor", "cpu", "µs", {AUTOGEN: 5})],
        {US: "on_actors.callers 100", AUTOGEN: "on_actors.callers 20"},
    ),
    "topic": Bench(
        [Versus("A delivery, 100 subscribers", "cpu", "µs", {AUTOGEN: 10, "pykka": 1, "xoscar": 1})],
        {
            US: "on_actors.topic 100",
            AUTOGEN: "on_actors.topic 30",
            "pykka": "on_pykka.topic 100",
            "xoscar": "on_xoscar.topic 100",
        },
    ),
    "turn": Bench(
        [Versus("A turn of no-op agents", "cpu", "µs", {AUTOGEN: 6, "LangGraph": 5})],
        {
            US: "on_teams.idle_turns 1000",
            AUTOGEN: "on_teams.idle_turns 1000",
            "LangGraph": "on_langgraph.idle_turns 1000",
        },
        rounds=6,
    ),
    "history": Bench(
        [Versus("A model turn, 1,000 messages of history", "cpu", "ms", {AUTOGEN: 4})],
        {US: "on_teams.long_history 10", AUTOGEN: "on_teams.long_history 10"},
        rounds=6,
    ),
    "teams": Bench(
        [Versus("Memory of 1,000 teams of no-op agents", "megabytes", "MB", {AUTOGEN: 3})],
        {US: "on_teams.live_idlers 1000", AUTOGEN: "on_teams.live_idlers 1000"},
        rounds=1,
    ),
    "assistants": Bench(
        [Versus("Memory of 1,000 teams of assistants", "megabytes", "MB", {AUTOGEN: 3})],
        {US: "on_teams.live_assistants 1000", AUTOGEN: "on_teams.live_assistants 1000"},
        rounds=1,
    ),
    "import": Bench(
        [Versus("Import of runtime, agents and teams", "cpu", "ms", {AUTOGEN: 2})],
        {US: "on_teams.imports", AUTOGEN: "on_teams.imports"},
    ),
    "journal": Bench(
        [
            Versus("A saved turn", "cpu", "µs", {"LangGraph": None}),
            Versus(
                "The journal's part, to a saved turn", "added", "µs", {"LangGraph": 2}, peers_figure="cpu"
            ),
            Versus("What saving adds on each side", "added", "µs", {"LangGraph": None}),
            Versus("Disk for 1,000 turns", "megabytes", "MB", {"LangGraph": None}, limit=2),
            Limit("A bare SQLite commit, the floor for a saved turn", "floor", "µs", None, side="SQLite"),
        ],
        {
            US: "on_journal.saved_turns 1000",
            "LangGraph": "on_langgraph.saved_turns 1000",
            "SQLite": "on_journal.bare_commits 600",
        },
    ),
    "cluster": Bench(
        [
            Versus("Cluster, pipelined to 100 actors", "pipelined", "a second", {AUTOGEN: 1}, True),
            Versus(
                "Cluster, pipelined to one actor", "pipelined_to_one_actor", "a second", {AUTOGEN: None}, True
            ),
            Versus("Cluster, one request at a time", "serial", "a second", {AUTOGEN: None}, True),
        ]
    ),
    "durable": Bench(
        [
            Versus(f"A durable message with a step, {actors}", figure, "a second", targets, True)
            for actors, figure, targets in (
                ("one actor", "one", {"Restate": 3.5, "DBOS": 6}),
                ("100 actors", "hundred", {"Restate": 5, "DBOS": 28}),
            )
        ],
        {
            US: "on_durable.on_postgres 500 30",
            "Restate": "on_restate.messages 150 10",
            "DBOS": "on_dbos.messages 100 3",
        },
        rounds=4,
        needs_postgres=True,
    ),
    "durable-sqlite": Bench(
        [
            Versus("A message with a step on SQLite, one actor", "one", "a second", {RELEASE: 2}, True),
            Versus("A message with a step on SQLite, 100 actors", "hundred", "a second", {RELEASE: 3}, True),
        ],
        {US: "on_durable.on_sqlite 400 20", RELEASE: "on_durable.on_sqlite 400 20"},
        rounds=4,
    ),
    "hot-actor": Bench(
        [
            Ratio(
                f"50 callers and one caller on one actor, {store}",
                f"{name}_fifty",
                f"{name}_one",
                "a second",
                4,
                True,
            )
            for name, store in STORES.items()
        ],
        {US: "on_durable.hot_actor 300 25"},
        rounds=4,
        needs_postgres=True,
    ),
    "backlog": Bench(
        [
            row
            for side, (name, _) in BACKLOGS.items()
            for row in (
                Ratio(
                    f"A backlog over 50,000 actors, and 100 busy ones, {side}",
                    "rate",
                    name,
                    "a second",
                    0.5,
                    True,
                    side,
                ),
                Limit(f"Peak memory growth for that backlog, {side}", "megabytes", "MB", None, side),
            )
        ],
        {
            US: "on_backlog.busy_actors 50",
            **{side: f"on_backlog.on_{name} 50000 {analyzed}" for side, (name, analyzed) in BACKLOGS.items()},
        },
        rounds=1,
        needs_postgres=True,
    ),
    "hosted": Bench(
        [
            Ratio(
                f"A message, hosted and in an open conversation, {turns}, {store}",
                f"{name}_{length}",
                f"{name}_{length}_open",
                "ms",
                2,
            )
            for name, store in STORES.items()
            for length, turns in (("short", "turns 2 to 6"), ("long", "turns 51 to 100"))
        ],
        {US: "on_host.hosted_and_open"},
        rounds=4,
        needs_postgres=True,
    ),
    "processes": Bench(
        [
            Ratio(f"{work}, and a local request, {store}", f"{name}_{kind}", f"{name}_local", "ms", target)
            for name, store in STORES.items()
            for work, kind, target in (
                ("A request to an actor that another process holds", "remote", 3),
                ("A publish seen in another process", "publish", 5),
                ("A hosted event seen in another process", "event", 5),
            )
        ],
        {US: "on_processes.latencies 50 25"},
        rounds=1,
        needs_postgres=True,
    ),
    "state": Bench(
        [
            Ratio(
                f"{change} of a {size} state, and msgpack alone",
                kind,
                f"{kind}_packed",
                "ms",
                4,
                False,
                size,
                size,
            )
            for size in ("1 MB", "10 MB")
            for change, kind in (("One field", "rows"), ("One member of a set", "set"))
        ],
        {"1 MB": "on_states.one_change 1 10", "10 MB": "on_states.one_change 10 3"},
        rounds=4,
    ),
    "stored": Bench(
        [
            Flat("Start-up on SQLite, 1,000 and a million actors", "sqlite_start", "ms"),
            Flat("Idle CPU on SQLite, 1,000 and a million actors", "sqlite_idle", "%"),
            Flat("Start-up on PostgreSQL, 1,000 and a million actors", "postgres_start", "ms"),
            Flat("Idle CPU on PostgreSQL, 1,000 and a million actors", "postgres_idle", "%"),
        ],
        {"small": "on_durable.large_store 1000", "large": "on_durable.large_store 1000000"},
        rounds=6,
        needs_postgres=True,
    ),
    "waiting": Bench(
        [
            Flat(f"{title} on {store}, 1,000 and a million waiting actors", f"{name}_{figure}", unit)
            for name, store in STORES.items()
            for title, figure, unit in (("Idle CPU", "idle", "%"), ("Tasks", "tasks", ""))
        ],
        {"small": "on_typed.waiting 1000", "large": "on_typed.waiting 1000000"},
        rounds=6,
        needs_postgres=True,
    ),
    "typed": Bench(
        [Ratio("A typed call, and a `RoutedAgent`'s durable message", "typed", "routed", "µs", 1.2)],
        {US: "on_typed.calls 500"},
    ),
    "long-actor": Bench(
        [Flat("A message to an assistant in an actor, at 100 and 10,000 messages", "cpu", "µs")],
        {"small": "on_typed.assistant 100", "large": "on_typed.assistant 10000"},
    ),
    "idle": Bench(
        [Limit("Each of a million idle actors", "bytes", "bytes", 600)],
        {US: "on_actors.idle_actors 1000000"},
        rounds=1,
    ),
    "flood": Bench(
        [Limit("A million publishes at a slow actor", "megabytes", "MB", 50)],
        {US: "on_actors.flood 1000000"},
        rounds=1,
    ),
    "subscriptions": Bench(
        [
            Limit("Adding 10,000 subscriptions", "adding", "s", 1, side="large"),
            Flat("A publish, among 10 and 10,000 subscriptions", "cpu", "µs"),
        ],
        {"small": "on_actors.subscriptions 10", "large": "on_actors.subscriptions 10000"},
    ),
    "long-turn": Bench(
        [Flat("A no-op turn, in runs of 100 and 10,000", "cpu", "µs")],
        {"small": "on_teams.idle_turns 100 100", "large": "on_teams.idle_turns 10000"},
        rounds=3,
    ),
    "long-assistant": Bench(
        [Flat("An assistant's turn, in runs of 100 and 10,000", "cpu", "µs")],
        {"small": "on_teams.assistant_turns 100 100", "large": "on_teams.assistant_turns 10000"},
        rounds=3,
    ),
    "long-journal": Bench(
        [
            Flat("What saving adds to a turn, in runs of 1,000 and 10,000", "added", "µs"),
            Flat("Disk for a turn, in runs of 1,000 and 10,000", "bytes_a_turn", "bytes"),
            Limit("Reopening 10,000 turns", "reopening", "s", 1, side="large"),
        ],
        {"small": "on_journal.saved_turns 1000", "large": "on_journal.saved_turns 10000"},
        rounds=4,
    ),
    "host": Bench(
        [
            Flat("A status request, at 100 and 10,000 turns", "status", "µs"),
            Flat("One more hosted chat message, at 100 and 10,000 turns", "message", "µs"),
        ],
        {"small": "on_host.requests 100", "large": "on_host.requests 10000"},
        rounds=4,
    ),
    "listing": Bench(
        [Flat("An owner's newest page, among a thousand and a million conversations", "cpu", "µs")],
        {"small": "on_host.newest_page 1000", "large": "on_host.newest_page 1000000"},
    ),
    "crowd": Bench(
        [
            Limit("Commits for a turn, 1,000 conversations at once", "commits_a_turn", "", 1),
            Limit("Longest stall of their loop, with no garbage collector", "stall", "ms", 100, side="bare"),
            Versus("Longest stall, 1,000 conversations", "stall", "ms", {"LangGraph": None}),
        ],
        {
            US: "on_journal.crowd 1000 1",
            "bare": "on_journal.crowd 1000 0",
            "LangGraph": "on_langgraph.crowd 1000",
        },
        rounds=4,
    ),
    "replay": Bench(
        [
            Limit("Recording 1,000 conversations of ten turns, 8 at once", "recording", "s", None),
            Limit("Replaying them with the command", "replaying", "s", None),
            Limit("Replaying, as a share of recording", "share", "%", 100),
        ],
        {US: "on_replay.batch 1000"},
        rounds=4,
    ),
    "service": Bench(
        [
            Limit("Failed, mixed or not overlapping, of 1,000 served streams a round", "faults", "", 0),
            Limit("Server's memory growth over the later rounds", "growth", "%", 5),
            Limit("Server's memory after the last round", "memory", "MiB", None),
            Limit("Server's CPU for a conversation", "cpu", "ms", None),
        ]
    ),
}
