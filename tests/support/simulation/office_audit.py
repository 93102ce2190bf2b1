"""The promises of handlers that wait, as checks on what an office's ledger holds."""

from collections import Counter, defaultdict

from . import cases
from .fleet_audit import FleetAudit


class OfficeAudit(FleetAudit):
    """It has the fleet's rules for effects, and finds no accounts and no desk to check."""

    def __init__(self, office):
        super().__init__(office)
        self._actions = dict(self._ledger.of("action"))
        self.seen.update(self._actions.values())
        self.seen.update({kind: self._ledger.count(kind) for kind in ("kept", "cancelled", "deploy")})
        self._states = {(type, key): state for type, key, state in self._ledger.of("state") if state}
        self._check_signals()
        self._check_cancels()
        self._check_jobs()
        self._check_versions()

    def _check_signals(self):
        """A handler sees a signal only once that is committed, so every run must see the same."""
        places, values = defaultdict(set), defaultdict(set)
        sent = {value: key for key, value in self._ledger.of("may signal")}
        for key, place, value in self._ledger.of("took"):
            values[place].add(value)
            self._require(len(values[place]) == 1, f"signal: the wait {place} gave {values[place]}")
            self.seen["timeout" if value is None else "taken"] += 1
            if value is not None:
                self._require(sent[value] == key, f"signal: {value} was not for {key}")
                places[value].add(place)
        for [value] in self._ledger.of("kept"):
            places[value].add("the inbox")
        for value, found in places.items():
            self._require(len(found) == 1, f"signal: {value} went to {sorted(found)}")
        for _, value in self._ledger.of("signal"):
            self._require(value in places, f"signal: {value} was lost")

    def _check_cancels(self):
        self._cancelled = {}
        for job, place in self._ledger.of("cancelled"):
            first = self._cancelled.setdefault(job, place)
            self._require(first == place, f"cancel: {job} had one at {first} and one at {place}")
            is_asked = self._fleet.cancel_time(job.partition(".")[0]) is not None
            self._require(is_asked and not job.endswith("undo"), f"cancel: nobody had cancelled {job}")

    def _check_jobs(self):
        replies = {}
        for job, reply in self._ledger.of("reply"):
            self._require(replies.setdefault(job, reply) == reply, f"reply: {job} gave two")
        handled = Counter(
            job for (type, _), each in self._states.items() if type == "case" for job in each["jobs"]
        )
        heard = Counter(self._states.get(("reader", "all"), {}).get("jobs", ()))
        for name, times in *handled.items(), *heard.items():
            self._require(times == 1, f"twice: {name} arrived {times} times")
        for job, reply in replies.items():
            if reply is None:
                self._require(self._fleet.cancel_time(job) is not None, f"cancel: nobody had cancelled {job}")
                continue
            self._require(job in handled, f"lost: {job} replied, and is in no state")
            is_whole = len(reply) == len(cases.plan_of(self._fleet, job))
            self._require(is_whole != (job in self._cancelled), f"reply: {job} came past {reply}")
            for place in reply:
                self._require(self._actions[place] != "publish" or place in heard, f"lost: the news {place}")
                self._require(self._actions[place] != "timer" or place in handled, f"lost: the timer {place}")
        for (_, key), state in self._states.items():
            for client in "ab":
                jobs = [job for job in state["jobs"] if job[0] == client and "." not in job]
                self._require(jobs == sorted(jobs), f"order: {key} handled {jobs}")

    def _check_versions(self):
        latest = {}
        for key, version in self._ledger.of("version"):
            self._require(version >= latest.get(key, 1), f"version: an older worker has written {key}")
            latest[key] = version
        for (_, key), state in self._states.items():
            self._require(state["upgrades"] <= 1, f"version: {key} was upgraded {state['upgrades']} times")
            self.seen["upgraded"] += state["upgrades"]
