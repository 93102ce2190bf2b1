"""One step of a scenario as both sides played it, and the questions that rules ask about it."""

from dataclasses import dataclass
from itertools import zip_longest

ABSENT = "(absent)"


@dataclass
class Step:
    """`ours` is greenroom's trace and `theirs` AutoGen's. `earlier` has our traces of the steps before."""

    ours: dict
    theirs: dict
    scenario: dict
    earlier: list

    @property
    def shows_task(self):
        return self.scenario["steps"][len(self.earlier)].get("output_task_messages")

    def differences(self):
        return list(_differences(self.ours, self.theirs, f"step {len(self.earlier)}"))

    def parts(self, kind=None, within=None):
        """The agents and teams of the scenario, or of one of its parts, at any depth."""
        part = within or self.scenario["root"]
        if kind in (None, part["kind"]):
            yield part
        for inner in [*part.get("members", []), *filter(None, map(part.get, ["team", "agent", "delegate"]))]:
            yield from self.parts(kind, inner)

    def names(self, within):
        return {part["name"] for part in self.parts(within=within)}

    def part(self, name):
        return next(part for part in self.parts() if part["name"] == name)

    def calls(self, kind=None):
        """Each model call as (caller, ours, theirs), optionally of one kind of caller only."""
        for name in dict.fromkeys(part["name"] for part in self.parts(kind)):
            sides = (side["requests"].get(name, []) for side in (self.ours, self.theirs))
            for our, their in zip_longest(*sides):
                yield name, our, their

    def requests(self, kind=None):
        """The requests that both sides made, in pairs."""
        return [(our["request"], their["request"]) for _, our, their in self.calls(kind) if our and their]

    def first_unequal_calls(self, kind=None):
        """For each caller whose calls differ, the first that does, as in `calls`."""
        first = {}
        for name, our, their in self.calls(kind):
            if our != their:
                first.setdefault(name, (name, our, their))
        return list(first.values())

    def parting(self):
        """The messages that both sides streamed, then the rest of ours and the rest of theirs."""
        ours, theirs = self.ours["stream"], self.theirs["stream"]
        same = next(
            (i for i, (our, their) in enumerate(zip_longest(ours, theirs)) if our != their), len(ours)
        )
        return ours[:same], ours[same:], theirs[same:]

    def speakers_before(self, action):
        """Who had spoken by the last `action` step."""
        done = [step["do"] for step in self.scenario["steps"][: len(self.earlier)]]
        last = max((number for number, each in enumerate(done) if each == action), default=0)
        return {message["source"] for step in self.earlier[:last] for message in step["stream"]}


def _differences(ours, theirs, path):
    """Each place where two JSON values differ, with what both have there."""
    if ours == theirs:
        return
    if isinstance(ours, list) and isinstance(theirs, list):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            yield from _differences(ours.get(key, ABSENT), theirs.get(key, ABSENT), f"{path}.{key}")
    else:
        yield path, repr(ours), repr(theirs)
