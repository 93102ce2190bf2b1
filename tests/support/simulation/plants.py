"""Bugs that the simulations have to find. They patch internals, so move each when its mechanism moves."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

from greenroom.agents.tools._approval import Gate
from greenroom.runtime.durable import _actors, _attempt, _history, _mail, _outcomes, _pauses, _tries
from greenroom.runtime.local import _lifecycle
from greenroom.state import Journal, Step
from greenroom.state.journal import _answers, _edit, _open_turn
from greenroom.state.steps._index import StepIndex
from greenroom.state.steps._news import News
from greenroom.state.steps._recorder import Recorder
from greenroom.state.stores import _commits, _leases
from greenroom.teams.conversation import _conversation
from greenroom.teams.host import _host, _runner
from support.faults import CRASH_BEFORE, LOST_ACK

from . import conversation_problems, fleet_problems, office_problems
from .world import planned_change


class Plant(NamedTuple):
    apply: Callable
    """Takes pytest's `monkeypatch`."""
    problems: Callable
    """Runs a seed of the simulation that has to find it."""
    symptom: str
    """A pattern for the start of one of the problems."""
    seeds: list[int]
    """To try in turn. The first is one that found it, which saves a search until the product changes."""


PLANTS = {}


def _planter(problems, symptom, seeds):
    def add(apply):
        PLANTS[apply.__name__] = Plant(apply, problems, symptom, seeds)
        return apply

    return add


def in_conversation(symptom, first, deploy=None):
    suitable = [seed for seed in range(1000) if deploy in (None, planned_change(seed))]
    return _planter(conversation_problems, symptom, [first, *suitable])


def in_fleet(symptom, first, fault=None):
    """Naming the `fault` that shows a bug keeps the search short when `first` no longer finds it."""
    return _planter(partial(fleet_problems, fault=fault), symptom, [first, *range(200)])


def in_office(symptom, first):
    return _planter(office_problems, symptom, [first, *range(200)])


def _forget_results(patch, kind):
    recall = Step.recall

    async def forgetful(self):
        recorded = await recall(self)
        return None if self.kind == kind else recorded

    patch.setattr(Step, "recall", forgetful)


# Conversations


@in_conversation("twice: ", first=2)
def read_nothing_back(patch):
    _forget_results(patch, "tool")


@in_conversation("key: ", first=4)
def give_each_try_a_key(patch):
    def note_start(self, call):
        self.note(call, {"kind": "start", "effect_key": (key := self.index.new_effect_key(call))})
        return key

    patch.setattr(Recorder, "note_start", note_start)


@in_conversation("no: ", first=96, deploy="no longer gated")
def ask_only_what_is_gated_today(patch):
    async def is_needed(self, arguments):
        return self._tool is not None and getattr(self._tool, "needs_approval", False)

    patch.setattr(Gate, "is_needed", is_needed)


@in_conversation("forgotten: ", first=2)
def abandon_without_keeping(patch):
    async def wind_up(team, journal):
        return None

    patch.setattr(_conversation, "wind_up", wind_up)


@in_conversation("twice: ", first=11)
def drop_results_in_an_outage(patch):
    patch.setattr(Journal, "is_behind", False)


@in_conversation("twice: ", first=42, deploy="step put in")
def start_past_a_recorded_effect(patch):
    patch.setattr(StepIndex, "skipped_effects", lambda self, key: [])


# Durable actors


@in_fleet("twice: .* was handled 2 times", first=3)
def ignore_the_receipt_on_a_retry(patch):
    patch.setattr(_history.MessageHistory, "settled", lambda self, letter: None)


@in_fleet("twice: the effect", first=0)
def read_no_step_of_a_handler_back(patch):
    _forget_results(patch, "step")


@in_fleet("lost: ", first=4)
def forget_what_a_finished_step_published(patch):
    patch.setattr(_attempt.Handler, "_keep_with_step", lambda *details: None)


@in_fleet("leak: ", first=0)
def publish_from_a_handler_that_failed(patch):
    close = _attempt.Attempt.close

    def leaky(self):
        if self.is_open and not self.interruption:
            self.engine.worker.post(list(map(_mail.waiting, self.outbox.letters.values())))
        close(self)

    patch.setattr(_attempt.Attempt, "close", leaky)


@in_fleet("lost: ", first=7, fault=CRASH_BEFORE)
def commit_publishes_after_the_receipt(patch):
    """Only a fault between the two commits shows this."""
    commit = _leases.StoredLease.commit

    def in_two(self, whole):
        sent = {key: whole.mail.pop(key) for key in list(whole.mail) if key[0] != self.address}
        first = commit(self, whole)
        if sent:
            first.then(lambda: commit(self, _outcomes.Commit(mail=sent)))
        return first

    patch.setattr(_leases.StoredLease, "commit", in_two)


@in_fleet("lost: ", first=0)
def fire_a_recurring_schedule_once(patch):
    taken = _mail.Stored.taken
    patch.setattr(_mail.Stored, "taken", lambda self, now: taken(self._replace(when=None), now))


@in_fleet("lost: ", first=0)
def keep_an_actor_that_another_worker_has_changed(patch):
    """Only several workers show this."""

    patch.setattr(_actors.ActorDriver, "retire", lambda self: None)
    patch.setattr(_lifecycle.Actors, "touch", lambda self, actor: None)
    load = _tries._load

    async def stale(lease, actor, attempt):
        return actor.agent if actor.agent and not actor.directive else await load(lease, actor, attempt)

    patch.setattr(_tries, "_load", stale)


@in_fleet("twice: ", first=1, fault="freeze")
def let_a_worker_that_was_frozen_commit(patch):
    """Only a freeze that outlasts the lease shows this."""
    fence, _ = _commits._SQLITE_FENCE.split("AND holder")
    patch.setattr(_commits, "_SQLITE_FENCE", fence.replace("last_commit = ?4", "last_commit = last_commit"))
    patch.setattr(_leases.StoredLease, "lose", lambda self: None)


@in_fleet("twice: |(?s:error: .*was taken over)", first=8, fault=LOST_ACK)
def refuse_a_commit_that_is_repeated(patch):
    """Only a lost acknowledgement shows this."""
    patch.setattr(_commits, "_APPLIED", f"{_commits._APPLIED} AND false")


# The host


@in_fleet("tasks: ", first=5)
def ignore_the_key_of_a_task(patch):
    task_item = _host._task_item
    patch.setattr(_host, "_task_item", lambda id, task, context, key: task_item(id, task, context, None))


@in_fleet("stuck: ", first=2)
def leave_the_run_of_a_dead_worker(patch):
    async def never(*_):
        pass

    def no_wake(id, label, due):
        return _runner.MailChange(f"#{id}", _runner.WAKE, None)

    patch.setattr(_runner, "wake_mail", no_wake)
    patch.setattr(_host.TeamHost, "adopt", never)


@in_fleet("status: ", first=0)
def publish_each_status_twice(patch):
    attach = _runner.Runner._attach

    def forgetful(self, journal, commit):
        self._hosting = self._hosting._replace(published=0)
        return attach(self, journal, commit)

    patch.setattr(_runner.Runner, "_attach", forgetful)


@in_fleet("signal: ", first=0)
def let_an_early_signal_end_every_wait(patch):
    kept_signal = _open_turn.OpenTurn.kept_signal

    def unspent(self, name):
        return (signal := kept_signal(self, name)) and {**signal, "id": "another"}

    patch.setattr(_open_turn.OpenTurn, "kept_signal", unspent)


@in_fleet("answer: ", first=1)
def run_an_edited_call_as_it_was_asked(patch):
    patch.setattr(_host, "answer_fields", lambda ask, answer: _answers.answer_fields(ask, answer.approved))


@in_fleet("edit: ", first=2)
def leave_a_forks_state_unedited(patch):
    patch.setattr(_edit, "edit_state", lambda state, messages, edits: state)


# Offices


@in_office("signal: .* went to ", first=0)
def leave_a_taken_signal_in_the_inbox(patch):
    patch.setattr(_attempt.Attempt, "_remove_signal", lambda self, name: None)


@in_office("twice: .* arrived ", first=1)
def publish_again_after_each_wait(patch):
    patch.setattr(_history.MessageHistory, "sent", [])


@in_office("cancel: .* had one at ", first=0)
def raise_a_cancel_at_every_step(patch):
    take_cancel = News.take_cancel
    patch.setattr(News, "take_cancel", lambda self: take_cancel(self) or True)


@in_office("stuck: ", first=0)
def keep_a_cancel_from_the_children(patch):
    patch.setattr(_attempt.Attempt, "pass_cancel_on", lambda self, address, request: None)


@in_office("order: ", first=3)
def unpark_mail_in_reverse(patch):
    def unparked(stored):
        change = _pauses.unparked(stored)
        return change if stored.when else change._replace(mail=change.mail._replace(due=next(times)))

    times = count(10**6, -1)
    patch.setattr(_outcomes, "unparked", unparked)
