"""What the world outside saw of one conversation, and the rules for effects as checks on that."""

import json
from collections import Counter, defaultdict


class Ledger:
    """Events in order, each a kind and its values. With a `path` they outlive the process."""

    def __init__(self, path=None):
        self._path = path
        lines = path.read_text().splitlines() if path and path.exists() else []
        self.events = [json.loads(line) for line in lines]
        self._counts = Counter(event[0] for event in self.events)

    def add(self, *event):
        self.events.append(list(event))
        self._counts[event[0]] += 1
        if self._path:
            with self._path.open("a") as file:
                print(json.dumps(event), file=file)

    def of(self, kind):
        return [values for each, *values in self.events if each == kind]

    def count(self, kind):
        return self._counts[kind]


class Audit:
    """Reads a ledger. An order is one thing that is meant to happen once."""

    def __init__(self, ledger):
        self.problems = []
        self.key_of, self.order_of = {}, {}
        self.finished = set()
        """The orders whose results the conversation has no excuse to lose."""
        self._unstored = set()  # those of them that no commit has held yet
        self._answers, self._ask_ids = {}, set()
        self._may_repeat, self._owed = set(), set()
        self._in_attempt = defaultdict(list)
        for self._at, (kind, *values) in enumerate(ledger.events):
            if check := getattr(self, f"_on_{kind}", None):
                check(*values)

    def _require(self, condition, problem):
        if not condition:
            self.problems.append(problem)

    def _on_problem(self, problem, *evidence):
        self.problems.append(problem)

    def _on_start(self, order, key, gated, once):
        self._require(order not in self.finished, f"twice: {order} had finished")
        if once and order in self.key_of:
            self._require(order in self._may_repeat, f"twice: {order} is at most once")
        self._require(self.key_of.setdefault(order, key) == key, f"key: {order} has two")
        self._require(self.order_of.setdefault(key, order) == order, f"key: {order} has another's")
        self._require(key.isascii() and len(key) <= 255, f"key: {key!r} fits no header")
        self._require(self._answers.get(order, not gated), f"no: {order} ran without a yes")
        self._may_repeat.discard(order)
        self._owed.discard(order)

    def _on_inserted(self, order, before):
        """A deploy has put the effect `order` ahead of `before`."""
        is_new = order not in self._in_attempt
        self._require(not (is_new and before in self._in_attempt), f"twice: {order} passed {before}")

    def _on_end(self, order):
        self._in_attempt[order].append(self._at)
        if order not in self.finished:
            self.finished.add(order)
            self._unstored.add(order)

    def _on_stored(self, order):
        self._unstored.discard(order)

    def _on_killed(self):
        self.finished -= self._unstored
        for order in self._unstored:
            self._in_attempt.pop(order, None)
        self._unstored = set()

    def _on_answer(self, id, kind, order, answer):
        if kind == "approval":
            self._answers[order] = answer
        elif kind == "outcome":
            self._require(order not in self.finished, f"forgotten: a person was asked what became of {order}")
            if answer is False:
                self._may_repeat.add(order)

    def _on_answered(self, id, kind, order, answer):
        self._require(id not in self._ask_ids, f"key: the ask {id} came back")
        self._ask_ids.add(id)
        if kind == "approval" and answer and order not in self.key_of:
            self._owed.add(order)

    def _on_giving_up(self):
        self._owed, self._in_attempt = set(), defaultdict(list)

    def _on_done(self):
        self._require(not self._owed, f"no: {sorted(self._owed)} had a yes, and never ran")
