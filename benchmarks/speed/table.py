"""What is measured. docs/background/performance.md gives the method of each bench."""

from rows import US, Bench, Figure, Ratio, Versus, growth

AUTOGEN = "AutoGen"
PEERS = {AUTOGEN, "DBOS", "LangGraph", "pykka", "Restate", "xoscar"}
RELEASE, RELEASE_COMMIT = "greenroom 0.2.0", "06114ee"
STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}
BACKLOGS = {"SQLite": ("sqlite", 0), "PostgreSQL, analyzed while empty": ("postgres", 1)}


def both(workload, other):
    return {US: workload, other: workload}


def sizes(function, small, large):
    return {"small": f"{function} {small}", "large": f"{function} {large}"}


BENCHES = {
    "request": Bench(
        [Versus("A request and its reply", "cpu", "µs", [AUTOGEN, "pykka", "xoscar"])],
        {
            US: "on_actors.requests 20000",
            AUTOGEN: "on_actors.requests 1000",
            "pykka": "on_pykka.requests 3000",
            "xoscar": "on_xoscar.requests 20000",
        },
        rounds=12,
    ),
    "callers": Bench(
        [Versus("A request, with 50 callers on one actor", "cpu", "µs", [AUTOGEN])],
        {US: "on_actors.callers 100", AUTOGEN: "on_actors.callers 20"},
    ),
    "topic": Bench(
        [Versus("A delivery to one of 100 subscribers", "cpu", "µs", [AUTOGEN, "pykka", "xoscar"])],
        {
            US: "on_actors.topic 100",
            AUTOGEN: "on_actors.topic 30",
            "pykka": "on_pykka.topic 100",
            "xoscar": "on_xoscar.topic 100",
        },
        rounds=10,
    ),
    "turn": Bench(
        [Versus("A turn of no-op agents", "cpu", "µs", [AUTOGEN, "LangGraph"])],
        {**both("on_teams.idle_turns 1000", AUTOGEN), "LangGraph": "on_langgraph.idle_turns 1000"},
    ),
    "history": Bench(
        [Versus("A model's turn, with 1,000 messages of history", "cpu", "ms", [AUTOGEN])],
        both("on_teams.long_history 10", AUTOGEN),
        rounds=4,
    ),
    "teams": Bench(
        [Versus("Memory of 1,000 teams of assistants", "megabytes", "MB", [AUTOGEN])],
        both("on_teams.live_assistants 1000", AUTOGEN),
        rounds=1,
    ),
    "import": Bench(
        [Versus("Importing a runtime, an assistant and a team", "cpu", "ms", [AUTOGEN])],
        both("on_teams.imports", AUTOGEN),
        rounds=8,
    ),
    "journal": Bench(
        [
            Versus("A saved turn", "cpu", "µs", ["LangGraph", RELEASE]),
            Versus("Disk for 1,000 turns", "megabytes", "MB", ["LangGraph"]),
            Ratio("A saved turn, and one bare synced commit", "cpu", "floor", "µs", US, "SQLite"),
        ],
        {
            US: "on_journal.saved_turns 1000",
            RELEASE: "on_journal.saved_turns 1000",
            "LangGraph": "on_langgraph.saved_turns 1000",
            "SQLite": "on_journal.bare_commits 600",
        },
        rounds=4,
    ),
    "crowd": Bench(
        [
            Versus("The longest stall, with 1,000 conversations", "stall", "ms", ["LangGraph"]),
            Figure("That stall with the garbage collector off", "stall", "ms", "bare"),
            Figure("Commits for a turn, with 1,000 conversations", "commits_a_turn", ""),
        ],
        {
            US: "on_journal.crowd 1000 1",
            "bare": "on_journal.crowd 1000 0",
            "LangGraph": "on_langgraph.crowd 1000",
        },
        rounds=1,
    ),
    "durable": Bench(
        [
            Versus(f"Durable messages with a step, {actors}", figure, "a second", ["Restate", "DBOS"], True)
            for actors, figure in (("one actor", "one"), ("100 actors", "hundred"))
        ],
        {
            US: "on_durable.on_postgres 300 20",
            "Restate": "on_restate.messages 100 6",
            "DBOS": "on_dbos.messages 60 2",
        },
        rounds=8,
        needs_postgres=True,
    ),
    "cluster": Bench(
        [
            Versus(f"Requests through a cluster, {load}", figure, "a second", [AUTOGEN], True)
            for load, figure in (
                ("pipelined to 100 actors", "pipelined"),
                ("pipelined to one actor", "pipelined_to_one_actor"),
                ("one at a time", "serial"),
            )
        ]
    ),
    "durable-sqlite": Bench(
        [
            Versus(f"Messages with a step on SQLite, {actors}", figure, "a second", [RELEASE], True)
            for actors, figure in (("one actor", "one"), ("100 actors", "hundred"))
        ],
        both("on_durable.on_sqlite 200 10", RELEASE),
        rounds=10,
    ),
    "served": Bench(
        [
            Versus("A served conversation", "conversation", "ms", [RELEASE]),
            Versus("A streamed token", "token", "µs", [RELEASE]),
        ],
        both("on_service.streams 100", RELEASE),
        rounds=1,
    ),
    "inbox": Bench(
        [Versus("Listing 10,000 open asks", "seconds", "s", [RELEASE])],
        both("on_service.inbox 10000", RELEASE),
        rounds=2,
    ),
    "prune": Bench(
        [Versus("Pruning 1,000 conversations", "seconds", "s", [RELEASE])],
        both("on_service.prune 1000", RELEASE),
        rounds=3,
    ),
    "hot-actor": Bench(
        [
            Ratio(f"50 callers and one, on one actor, {store}", f"{name}_fifty", f"{name}_one", "a second")
            for name, store in STORES.items()
        ],
        {US: "on_durable.hot_actor 200 25"},
        rounds=4,
        needs_postgres=True,
    ),
    "backlog": Bench(
        [
            row
            for side, (name, _) in BACKLOGS.items()
            for row in (
                Ratio(f"A backlog, and 100 busy actors, {side}", "rate", name, "a second", side, US),
                Figure("Peak memory growth for that backlog", "megabytes", "MB", side),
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
            )
            for name, store in STORES.items()
            for length, turns in (
                ("short", "turns 2 to 6"),
                ("middling", "turns 26 to 49"),
                ("long", "turns 51 to 100"),
            )
        ],
        {US: "on_host.hosted_and_open"},
        rounds=6,
        needs_postgres=True,
    ),
    "tools": Bench(
        [Ratio("A hosted message, with 50 function tools and with none", "fifty", "none", "ms")],
        {US: "on_host.with_tools 30"},
        rounds=12,
    ),
    "processes": Bench(
        [
            Ratio(f"{work}, and a local request, {store}", f"{name}_{kind}", f"{name}_local", "ms")
            for name, store in STORES.items()
            for work, kind in (
                ("A request to another process", "remote"),
                ("A publish seen in another process", "publish"),
                ("A hosted event seen in another process", "event"),
            )
        ],
        {US: "on_processes.latencies 50 25"},
        rounds=1,
        needs_postgres=True,
    ),
    "state": Bench(
        [
            Ratio(f"{change} of a {size} state, and msgpack alone", kind, f"{kind}_packed", "ms", size)
            for size in ("1 MB", "10 MB")
            for change, kind in (("One field", "rows"), ("One member of a set", "set"))
        ],
        {"1 MB": "on_states.one_change 1 8", "10 MB": "on_states.one_change 10 3"},
        rounds=2,
    ),
    "typed": Bench(
        [Ratio("A typed call, and a `RoutedAgent`'s durable message", "typed", "routed", "µs")],
        {US: "on_typed.calls 300"},
        rounds=4,
    ),
    "replay": Bench(
        [Ratio("Replaying 300 conversations, and recording them", "replaying", "recording", "s")],
        {US: "on_replay.batch 300"},
        rounds=1,
    ),
    "show": Bench(
        [Ratio("`greenroom show` of ten turns, and `greenroom --help`", "show", "help", "ms")],
        {US: "on_replay.show"},
    ),
    "stored": Bench(
        [
            growth(f"{title} on {store}, with a million and 1,000 actors", f"{name}_{figure}", unit)
            for name, store in STORES.items()
            for title, figure, unit in (("Start-up", "start", "ms"), ("Idle CPU", "idle", "%"))
        ],
        sizes("on_durable.large_store", 1000, 1_000_000),
        rounds=3,
        needs_postgres=True,
    ),
    "waiting": Bench(
        [
            growth(f"{title} on {store}, with a million and 1,000 waiting actors", f"{name}_{figure}", unit)
            for name, store in STORES.items()
            for title, figure, unit in (("Idle CPU", "idle", "%"), ("Tasks", "tasks", ""))
        ],
        sizes("on_typed.waiting", 1000, 1_000_000),
        rounds=4,
        needs_postgres=True,
    ),
    "fleet": Bench(
        [
            growth(f"A page of {what} on {store}, among a million and 1,000 actors", f"{name}_{figure}", "ms")
            for name, store in STORES.items()
            for what, figure in (("matches", "where"), ("stuck actors", "stuck"), ("asks", "inbox"))
        ],
        sizes("on_fleet.listings", 1000, 1_000_000),
        rounds=4,
        needs_postgres=True,
    ),
    "long-call": Bench(
        [
            growth("A child that waits, in a handler with 1,000 and 100", "child", "µs"),
            growth("A wake, in a handler that wakes 200 and 20 times", "wake", "µs"),
        ],
        sizes("on_typed.long_calls", "100 20", "1000 200"),
        rounds=2,
    ),
    "long-actor": Bench(
        [growth("A message to an assistant in an actor, at 10,000 and 100 messages", "cpu", "µs")],
        sizes("on_typed.assistant", 100, 10_000),
        rounds=4,
    ),
    "long-turn": Bench(
        [growth("An assistant's turn, in runs of 10,000 and 100", "cpu", "µs")],
        sizes("on_teams.assistant_turns", "100 100", 10_000),
        rounds=2,
    ),
    "selector": Bench(
        [growth("A selector's turn, at 10,000 and 1,000 messages", "cpu", "µs")],
        sizes("on_histories.selector", 1000, 10_000),
        rounds=4,
    ),
    "remote": Bench(
        [growth("A turn with a `RemoteAgent`, in runs of 600 and 60", "cpu", "µs")],
        sizes("on_histories.remote", "60 10", "600 1"),
    ),
    "long-journal": Bench(
        [
            growth("A saved turn, in runs of 10,000 and 1,000", "cpu", "µs"),
            growth("Disk for a turn, in those runs", "bytes_a_turn", "bytes"),
            Figure("Reopening 10,000 turns", "reopening", "s", "large"),
        ],
        sizes("on_journal.saved_turns", 1000, 10_000),
        rounds=1,
    ),
    "host": Bench(
        [
            growth("A status request, at 3,000 and 100 turns", "status", "µs"),
            growth("One more hosted message, at those lengths", "message", "µs"),
        ],
        sizes("on_host.requests", 100, 3000),
        rounds=3,
    ),
    "listing": Bench(
        [growth("An owner's newest page, among a million and 1,000 conversations", "cpu", "µs")],
        sizes("on_host.newest_page", 1000, 1_000_000),
    ),
    "subscriptions": Bench(
        [
            growth("A publish, among 10,000 and 10 subscriptions", "cpu", "µs"),
            Figure("Adding 10,000 subscriptions", "adding", "s", "large"),
        ],
        sizes("on_actors.subscriptions", 10, 10_000),
    ),
    "idle": Bench(
        [Figure("Memory of each of 300,000 idle actors", "bytes", "bytes")],
        {US: "on_actors.idle_actors 300000"},
        rounds=1,
    ),
    "flood": Bench(
        [Figure("Memory for 300,000 publishes at a slow actor", "megabytes", "MB")],
        {US: "on_actors.flood 300000"},
        rounds=1,
    ),
    "service": Bench(
        [
            Figure("Failed, mixed or not overlapping, of 1,000 served streams", "faults", ""),
            Figure("The server's memory with those streams", "memory", "MiB"),
        ],
        {US: "on_service.crowd 1000"},
        rounds=1,
    ),
}
