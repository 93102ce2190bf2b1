"""The promises of durable actors and of the host, as checks on what a fleet's ledger holds."""

from collections import Counter, defaultdict

from . import firm
from .fleet import DESK, FORK

FATAL = {"crash", "crash before", "crash after", "restart", "freeze"}
"""The faults after which another process may carry on, without a result that had yet to be stored."""


class FleetAudit:
    def __init__(self, fleet):
        self._fleet, self._ledger = fleet, fleet.ledger
        self.problems = [problem for [problem] in self._ledger.of("problem")]
        self.seen = Counter()
        """How often each kind of action was checked."""
        self._results = {}  # the latest of each effect
        self._check_effects()
        if self._ledger.count("account"):
            self._check_accounts()
            self._check_desk()

    def _require(self, condition, problem):
        if not condition:
            self.problems.append(problem)

    def _check_effects(self):
        """An effect may start again only if a process lost its result before that was stored or used.

        A frozen process may also begin or end one that it had recorded as started, after its successor has.
        """
        key_of, order_of, ended_in, kept, troubled, frozen = {}, {}, {}, set(), set(), set()
        for kind, *values in self._ledger.events:
            match kind, values:
                case "start", [order, key, process]:
                    self._require(key_of.setdefault(order, key) == key, f"key: {order} has two")
                    self._require(order_of.setdefault(key, order) == order, f"key: {order} has another's")
                    if result := self._results.get(order):
                        is_lost = result not in kept and ended_in[result][1] in troubled
                        self._require(is_lost or process in frozen, f"twice: the effect {order} had finished")
                case "end", [order, result, process]:
                    ended_in[result] = order, process
                    if self._results.get(order) not in kept:
                        self._results[order] = result
                case "stored" | "got", [result] if result in ended_in:
                    order = ended_in[result][0]
                    is_first = self._results[order] == result or self._results[order] not in kept
                    self._require(is_first, f"twice: two results of {order} were kept")
                    self._results[order] = result
                    kept.add(result)
                case "fault", [fault, process] if fault in FATAL:
                    troubled.add(process)
                    frozen.update([process] * (fault == "freeze"))
                case "exit", [process]:
                    troubled.add(process)
                case "cut off", [process] if self._fleet.size > 1:
                    troubled.add(process)

    # Accounts

    def _check_accounts(self):
        self._entries = defaultdict(list)
        for account, done in self._ledger.of("account"):
            for place, (id, results, at) in enumerate(done):
                self._entries[id].append((account, place, results, at))
        self._expected = set()
        for job, verb in self._ledger.of("job"):
            self.seen["doomed" if job.is_doomed else f"client's {verb}"] += 1
            if not job.is_doomed:
                self._check_job(job)
        for order in self._orders("book"):
            self._check_job(firm.booking(self._fleet, order))
        for id in self._entries.keys() - self._expected:
            self.problems.append(f"leak: {id} was handled, though it failed or was never to be sent")
        for [reply] in self._ledger.of("reply"):
            self._require(reply == self._reply_of(reply[0]), f"reply: {reply} is not what was committed")
        # A request is a dead letter only if its caller has gone.
        doomed = {job.id: verb for job, verb in self._ledger.of("job") if job.is_doomed}
        [[dead]] = self._ledger.of("dead")
        published = sorted(id for id, verb in doomed.items() if verb == "publish")
        is_right = sorted(id for id in dead if doomed.get(id) != "request") == published
        self._require(is_right, f"dead: the dead letters are {dead}, where {published} had to fail")

    def _reply_of(self, id):
        return next(([id, place, results] for _, place, results, _ in self._entries.get(id, ())), None)

    def _entry(self, id, account, times=1):
        self._expected.add(id)
        entries = self._entries.get(id, [])
        self._require(len(entries) >= times, f"lost: {id} was handled {len(entries)} times")
        self._require(len(entries) <= times, f"twice: {id} was handled {len(entries)} times")
        self._require(all(entry[0] == account for entry in entries), f"leak: {id} went to another account")
        return entries[0] if entries else None

    def _check_job(self, job, caller=None):
        """Check it, and all that it leads to. Gives its entry."""
        if (entry := self._entry(job.id, job.account)) is None:
            return None
        _, _, results, at = entry
        places = defaultdict(list)
        for (verb, sent), result in zip(firm.plan_of(self._fleet, job, caller), results, strict=True):
            self.seen[verb] += 1
            expected = None
            match verb:
                case "step" | "flaky step":
                    expected = self._results.get(sent.id, "a result")
                case "gather":
                    expected = [self._results.get(f"{sent.id}{part}") for part in "abc"]
                case "request" | "call back":
                    self._check_job(sent, job.account if verb == "request" else None)
                    expected = self._reply_of(sent.id)
                    if verb == "call back":  # it runs again with its account's message, so its place may move
                        result, expected = result[::2], expected and expected[::2]
                case "publish" | "publish in step":
                    if verb == "publish in step":
                        expected = self._results.get(f"{sent.id}p", "a result")
                    if (heard := self._check_job(sent)) and not self._is_flaky(sent):
                        places[sent.account].append(heard[1])
                case "schedule":
                    if fired := self._check_job(sent):
                        self._require(fired[3] >= at + firm.DELAY, f"early: {sent.id} fired too soon")
                case "repeat":
                    self._entry(sent.id, job.account, firm.TICKS)
                    for number, tick in enumerate(self._entries.get(sent.id, ()), 1):
                        self._require(
                            tick[3] >= at + number * firm.DELAY, f"early: {sent.id} ticked too soon"
                        )
            self._require(result == expected, f"result: {job.id} kept {result} for {expected}")
        for each in places.values():
            self._require(each == sorted(each), f"order: the publishes of {job.id} passed each other")
        return entry

    def _is_flaky(self, job, caller=None):
        """Whether it fails once, and so comes back behind later mail."""
        return any(
            verb == "flaky step" or (verb == "request" and self._is_flaky(sent, job.account))
            for verb, sent in firm.plan_of(self._fleet, job, caller)
        )

    # The desk

    def _orders(self, tool):
        tasks = [*self._fleet.tasks, *["forked"] * self._fleet.has_fork]
        replies = [each for task in tasks for each in firm.calls_of(self._fleet, task)]
        orders = [order for each in replies for name, order in each if name == tool]
        self.seen[tool] = len(orders)
        return orders

    def _check_desk(self):
        tasks = [f"Task {task}" for task in self._fleet.tasks]
        expected = {DESK: (tasks, 0)}
        if self._fleet.has_fork:
            self.seen["edited fork"] += 1
            expected[FORK] = ["Task edited", *tasks[1:], "Task forked"], len(tasks)
        for [prompt] in self._ledger.of("prompt"):
            if prompt[-1] == "Task forked":
                self._require(prompt == expected[FORK][0], f"edit: the fork's model was shown {prompt}")
            else:
                self._require(prompt == tasks[: len(prompt)], f"tasks: a model was shown {prompt}")
        found = {id: rest for id, *rest in self._ledger.of("conversation")}
        for id, (wanted, inherited) in expected.items():
            taken, heard = found.get(id, ([], []))
            self._require(taken == wanted, f"tasks: {id} took {taken}")
            ends = [turns for status, turns in heard if status == "idle"]
            is_once = ends == list(range(inherited + 1, len(wanted) + 1))
            self._require(is_once, f"status: a subscriber to {id} heard {heard}")
        for order in self._orders("pay") + self._orders("track"):
            self._require(order in self._results, f"lost: the tool call {order} never finished")
        self._check_refunds()
        self._check_signals()

    def _check_refunds(self):
        answers = defaultdict(list)
        for order, cents in self._ledger.of("answer"):
            answers[order].append(cents)
            self.seen[{None: "no", 100: "yes", 40: "edited call"}[cents]] += 1
        for order in self._orders("refund"):
            self._require(len(answers[order]) == 1, f"ask: {order} was asked {len(answers[order])} times")
            ran = {cents for each, cents in self._ledger.of("refunding") if each == order}
            allowed = set(answers[order]) - {None}
            self._require(ran == allowed, f"answer: {order} was allowed {allowed}, and ran with {ran}")

    def _check_signals(self):
        pairs = {tuple(each) for each in self._ledger.of("signalled")}
        sent = sorted(news for [news] in self._ledger.of("signal"))
        self._require(
            sorted(news for _, news in pairs) == sent, f"signal: {sent} ended the waits {sorted(pairs)}"
        )
