"""Stored schedules and timers, on every set-up."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from greenroom.runtime import SerializationError
from greenroom.state import step
from support.actors import until
from support.cluster import A, B, action, write
from support.setups import entries

DAY = timedelta(days=1)


async def schedules(setup, id=A):
    return {each.name: each for each in (await setup.store.actors.read(id)).schedules}


async def test_a_schedule_outlasts_its_runtime_and_fires_once_in_one_that_has_the_type(setup):
    client = await setup.join("")
    await client.schedule("follow-up", write("replaced"), A, after=DAY)
    await client.schedule("follow-up", write("due"), A, after=3 * DAY)
    await client.schedule("follow-up", write("another's"), B, at=datetime.now(UTC) + 2 * DAY)
    await client.schedule("dropped", write("dropped"), A, after=DAY)
    await client.unschedule("dropped", A)
    await client.unschedule("never set", A)
    await client.close()
    workers = [await setup.join() for _ in range(3)]
    for worker in workers:
        await worker.advance_clock(2.5 * DAY)
    await setup.comes_to_hold(B, ["another's"])
    assert await entries(workers[0], A) == []
    for worker in workers:
        await worker.advance_clock(DAY)
    await setup.comes_to_hold(A, ["due"])
    assert [await entries(worker, A) for worker in workers] == [["due"]] * 3
    assert await schedules(setup) == {}


async def test_a_recurring_schedule_that_was_missed_fires_once(setup):
    runtime = await setup.join()
    await runtime.schedule("daily", write("tick"), A, every=DAY)
    first = (await schedules(setup))["daily"].due
    await runtime.advance_clock(10.5 * DAY)
    await setup.comes_to_hold(A, ["tick"])
    assert abs((await schedules(setup))["daily"].due - first - 10 * DAY) < timedelta(seconds=1)
    await runtime.advance_clock(DAY)
    await setup.comes_to_hold(A, ["tick"] * 2)


async def test_cron_keeps_to_its_timezone(setup):
    runtime = await setup.join()
    await runtime.schedule("report", write("report"), A, cron="30 9 * * MON", timezone="Europe/Berlin")
    for fired in range(1, 4):
        due = (await schedules(setup))["report"].due.astimezone(ZoneInfo("Europe/Berlin"))
        assert f"{due:%a %H:%M}" == "Mon 09:30"
        await runtime.advance_clock(91 * DAY)  # and so into and out of summer time
        await setup.comes_to_hold(A, ["report"] * fired)


async def test_a_handler_can_replace_or_remove_a_schedule_that_is_due(setup):
    @action
    async def first(self, ctx):
        self.entries.append(await step("work", str, "first"))
        await self.unschedule("second")
        await self.schedule("first", write("again"), after=3 * DAY)

    runtime = await setup.join()
    await runtime.schedule("first", first(), A, every=DAY)
    await runtime.schedule("second", write("called off"), A, after=2 * DAY)
    await runtime.advance_clock(3 * DAY)
    await setup.comes_to_hold(A, ["first"])
    await runtime.advance_clock(3 * DAY)
    await setup.comes_to_hold(A, ["first", "again"])
    assert await schedules(setup) == {}


async def test_a_recurring_schedule_goes_on_after_a_failure(setup):
    @action
    async def fail(self, ctx):
        raise KeyError("boom")

    runtime = await setup.join()
    await runtime.schedule("daily", fail(), A, every=DAY)
    for count in 1, 2:
        await runtime.advance_clock(DAY)
        await until(lambda count=count: len(setup.dead) == count)
    assert len(await setup.store.actors.dead_letters(A)) == 2


async def test_send_later_is_stored_and_its_token_calls_it_off(setup):
    tokens = []

    @action
    async def set_timers(self, ctx):
        self.send_later(60, write("at once")).cancel()
        tokens.extend(self.send_later(60, write(text)) for text in ("by a handler", "from outside"))
        self.send_later(120, write("kept"))

    @action
    async def call_off(self, ctx):
        tokens[0].cancel()

    first = await setup.join()
    await first.send_message(set_timers(), A)
    await first.send_message(call_off(), A)
    tokens[1].cancel()
    first.send_later(60, write("never set"), A).cancel()
    first.send_later(180, write("set outside"), A)
    await first.close()
    await (await setup.join()).advance_clock(DAY)
    await setup.comes_to_hold(A, ["kept", "set outside"])


async def test_a_bad_schedule_is_refused_with_its_cause(setup):
    runtime = await setup.join()
    for complaint, options in [
        ("one of after", {}),
        ("one of after", {"after": 1, "cron": "* * * * *"}),
        ("from 0 up", {"after": -1}),
        ("from 0 up", {"after": float("nan")}),
        ("more than 0", {"every": timedelta()}),
        ("with a timezone", {"at": datetime(2030, 1, 1)}),
        ("not valid", {"cron": "61 * * * *"}),
        ("no timezone 'Mars'", {"cron": "* * * * *", "timezone": "Mars"}),
        ("cron only", {"after": 1, "timezone": "UTC"}),
    ]:
        with pytest.raises(ValueError, match=complaint):
            await runtime.schedule("bad", write(), A, **options)
    with pytest.raises(ValueError, match="printable"):
        await runtime.schedule("\0", write(), A, after=1)
    with pytest.raises(SerializationError, match="its type, Setup, is not plain data"):
        await runtime.schedule("bad", setup, A, after=1)
    assert await setup.store.actors.summaries() == []


async def test_a_recurring_schedule_that_is_declared_again_keeps_its_due_time(setup):
    @action
    async def declare(self, ctx):
        await self.schedule("daily", write("tick"), every=DAY)

    first = await setup.join()
    await first.schedule("daily", write("tick"), A, every=DAY)
    due = (await schedules(setup))["daily"].due
    await first.close()
    second = await setup.join()
    await second.advance_clock(DAY / 2)
    await second.schedule("daily", write("tick"), A, every=DAY)
    await second.send_message(declare(), A)
    assert (await schedules(setup))["daily"].due == due
    await second.advance_clock(0.6 * DAY)
    await setup.comes_to_hold(A, ["tick"])


async def test_a_schedule_that_differs_or_was_removed_starts_afresh(setup):
    @action
    async def restart(self, ctx):
        await self.unschedule("daily")
        await self.schedule("daily", write("tock"), every=2 * DAY, after=DAY)

    @action
    async def reword(self, ctx):
        await self.schedule("daily", write("tick"), every=2 * DAY, after=DAY)

    runtime, dues = await setup.join(), []
    for declare in (
        lambda: runtime.schedule("daily", write("tick"), A, every=DAY),
        lambda: runtime.schedule("daily", write("tock"), A, every=DAY),
        lambda: runtime.schedule("daily", write("tock"), A, every=DAY, after=DAY),
        lambda: runtime.schedule("daily", write("tock"), A, every=2 * DAY, after=DAY),
        lambda: runtime.send_message(restart(), A),
        lambda: runtime.send_message(reword(), A),
        lambda: runtime.schedule("daily", write("tick"), A, after=DAY),
        lambda: runtime.schedule("daily", write("tick"), A, after=DAY),
    ):
        await declare()
        dues.append((await schedules(setup))["daily"].due)
        await runtime.advance_clock(3600)
    assert [round((due - dues[0]) / timedelta(hours=1)) for due in dues] == list(range(8))


async def test_cron_takes_the_usual_names(setup):
    names = {
        "@hourly": "0 * * * *",
        "@daily": "0 0 * * *",
        "@midnight": "0 0 * * *",
        "@weekly": "0 0 * * SUN",
        "@monthly": "0 0 1 * *",
        "@yearly": "0 0 1 1 *",
        "@annually": "0 0 1 1 *",
    }
    client = await setup.join("")
    await client.advance_clock(timedelta(minutes=70 - datetime.now(UTC).minute))  # clear of a full hour
    for cron in {*names, *names.values()}:
        await client.schedule(cron, write("tick"), A, cron=cron)
    found = await schedules(setup)
    assert [found[name].due for name in names] == [found[fields].due for fields in names.values()]
    with pytest.raises(ValueError, match="'@reboot' is not valid"):
        await client.schedule("boot", write("tick"), A, cron="@reboot")
