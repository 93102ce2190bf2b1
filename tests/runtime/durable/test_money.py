"""Three processes move money among 100 accounts through random SIGKILLs. `make chaos` makes 1,000 of them."""

import multiprocessing
import os
import random
from collections import Counter, defaultdict

import anyio
import pytest

from support import bank
from support.cluster import eventually

FULL = os.environ.get("GREENROOM_CHAOS") == "full"
KILLS = int(os.environ.get("GREENROOM_KILLS", 1_000 if FULL else 12))


def lines(*paths):
    return [line.split() for path in paths if path.exists() for line in path.read_text().splitlines()]


@pytest.mark.timeout(300 + 3 * KILLS)
@pytest.mark.parametrize(
    "setup_and_backend", [(each, "asyncio") for each in ("sqlite", "postgres", "nats")], ids="-".join
)
async def test_the_total_holds_and_no_finished_step_repeats(setup, tmp_path):
    rng, actors, retried = random.Random(0), setup.store.actors, []
    # Forking from a process that has imported everything makes a restart quick, and so the kills dense.
    context = multiprocessing.get_context("forkserver")
    stores = [f"greenroom.state.stores.{name}" for name in ("_store", "_sqlite", "_postgres")]
    runtimes = [f"greenroom.runtime.{name}" for name in ("_routed", "cluster._broker", "local._transport")]
    context.set_forkserver_preload([*stores, *runtimes])

    async def spawn(slot):
        arguments = slot, str(tmp_path), setup.location, setup.nats and setup.nats.url
        workers[slot] = process = context.Process(target=bank.main, args=arguments, daemon=True)
        process.start()

        async def is_ready():
            assert process.is_alive()
            return [str(process.pid)] in lines(tmp_path / "ready")

        await eventually(is_ready)

    async def states():
        found = [(await actors.read(bank.account(n), limit=1)).state for n in range(bank.ACCOUNTS)]
        return [each or bank.Account(None).state for each in found]

    async def has_settled():
        # Five kills in a row may hit one message, which is then a dead letter.
        retried.extend([await actors.retry(each) for each in await actors.dead_letters()])
        if len(list(tmp_path.glob("done-*"))) < 3 * bank.LANES:
            return False
        waiting = sum(each.mail + each.schedules + each.dead_letters for each in await actors.summaries())
        return not waiting

    workers = {}
    try:
        for slot in range(3):
            await spawn(slot)
        for _ in range(KILLS):
            await anyio.sleep(rng.uniform(0, 0.5))
            workers[slot := rng.randrange(3)].kill()
            workers[slot].join()
            await spawn(slot)
        (tmp_path / "stop").touch()
        await eventually(has_settled, 120)
        accounts = await states()
    finally:
        for process in workers.values():
            process.kill()
            process.join()

    transfers = [bank.transfer(id) for [id] in lines(*tmp_path.glob("lane-*"))]
    assert {each.way for each in transfers} == set(bank.WAYS)
    assert sum(each["balance"] for each in accounts) == bank.ACCOUNTS * bank.OPENING
    tries = defaultdict(list)
    for id, *effect in lines(tmp_path / "effects"):
        tries[id].append(effect)
    for number, state in enumerate(accounts):
        paid = [each for each in transfers if each.source == number]
        received = [each for each in transfers if each.target == number]
        assert state["balance"] == bank.OPENING + sum(e.amount for e in received) - sum(
            e.amount for e in paid
        )
        assert sorted(state["confirmed"]) == sorted(each.id for each in paid if each.way == "call back")
        for kind, expected in ("debit", paid), ("credit", received):
            assert Counter(id for id, *_ in state[f"{kind}s"]) == Counter(each.id for each in expected)
            for id, *results in state[f"{kind}s"]:
                names = [name for name, _, _ in tries[f"{kind}-{id}"]]
                assert names == sorted(names), "a step ran again after the next had started"
                assert len({(name, key) for name, key, _ in tries[f"{kind}-{id}"]}) == 2
                assert results == list({name: result for name, _, result in tries[f"{kind}-{id}"]}.values())
    cut_off = sum(len(each) - 2 for each in tries.values())
    print(
        f"\n{setup.name}: {KILLS:,} kills, {len(transfers):,} transfers, {cut_off:,} cut-off steps, "
        f"{len(lines(tmp_path / 'errors'))} requests and {len(retried)} dead letters retried"
    )
