"""Allowed differences of behaviour. docs/background/autogen.md explains each under its name here.

Each rule recognises a step in which the two sides rightly part ways. The scenario is compared no further.
"""

from rewrites import ORCHESTRATOR
from scenarios import parallel_nodes
from server import USAGE

FORKS = {}
COMPLETE = "Digraph execution is complete"


def rule(function):
    return FORKS.setdefault(function.__name__.replace("_", "-"), function)


def crashed(step, words):
    """Whether AutoGen failed with these words, having streamed nothing that we did not."""
    return words in (step.theirs["error"] or {}).get("text", "") and not step.parting()[2]


def remembers(step, action, roots):
    """Whether someone within `roots` spoke before an `action`, and the sides part within those."""
    _, ours, theirs = step.parting()
    for root in roots:
        inside = step.names(root)
        differ = {name for name, _, _ in step.first_unequal_calls()}
        differ |= {message["source"] for message in ours[:1] + theirs[:1]}
        if inside & step.speakers_before(action) and inside & differ:
            return True
    return False


def delegates(step):
    return [part["delegate"] for part in step.parts() if "delegate" in part]


@rule
def stop_word_in_thought(step):
    """The sides part right after a turn with such a thought, and AutoGen's team is the one that stops."""
    shared, _, theirs = step.parting()
    thinkers = {
        each["source"] for each in shared if each["type"] == "ThoughtEvent" and "DONE" in each["content"]
    }
    for team in step.parts():
        if shared and shared[-1]["source"] in thinkers and "TextMentionTermination" in repr(team.get("stop")):
            inside = step.names(team)
            if shared[-1]["source"] in inside and not (theirs and theirs[0]["source"] in inside):
                return True
    return False


@rule
def results_keep_their_call(step):
    """A window that holds only a tool's results: AutoGen sends neither those nor the call."""
    for _, our, their in step.first_unequal_calls("AssistantAgent"):
        if our and their:
            ours, theirs = ([each["role"] for each in call["request"]["messages"]] for call in (our, their))
            if ours[-1:] == ["tool"] != theirs[-1:]:
                return True
    return False


@rule
def inner_state_saved(step):
    wrappers = [*step.parts("MessageFilterAgent"), *step.parts("SocietyOfMindAgent")]
    return remembers(step, "reload", [*wrappers, *delegates(step)])


@rule
def inner_state_reset(step):
    return remembers(step, "reset", delegates(step))


@rule
def orchestrator_echo(step):
    """AutoGen shows the task again, where we go straight to the brief."""
    shared, ours, theirs = step.parting()
    if len(shared) < 2 and step.scenario["root"]["kind"] == "MagenticOneGroupChat" and step.shows_task:
        return False
    is_brief = ours and ours[0]["source"] == ORCHESTRATOR and str(ours[0]["content"]).startswith("(brief")
    return is_brief and ours[0] in theirs[1:]


@rule
def orchestrator_counts(step):
    """On a later task, one side asks for a ledger where the other gives up or plans again."""
    for name, our, their in step.first_unequal_calls("MagenticOneGroupChat"):
        calls = [call for each in (*step.earlier, step.ours) for call in each["requests"].get(name, [])]
        tasks = sum(len(call["request"]["messages"]) == 1 for call in calls)
        if (
            tasks > 1
            and our
            and their
            and ("response_format" in our["request"]) != ("response_format" in their["request"])
        ):
            return True
    return False


@rule
def orchestrator_reads_any_reply(step):
    return crashed(step, "AssertionError") and any(
        message["type"].startswith("Structured") for message in step.parting()[0]
    )


@rule
def inner_team_speaks_again(step):
    return crashed(step, "Task list cannot be empty")


@rule
def parallel_stop(step):
    """A condition stops our graph just after parallel replies, and AutoGen's goes on or counts fewer."""
    shared, ours, theirs = step.parting()
    replies = [each["source"] for each in shared if each["type"].endswith("Message")]
    reasons = step.ours["stop_reason"], step.theirs["stop_reason"]
    for graph in step.parts("GraphFlow"):
        together = [graph["members"][index]["name"] for index in parallel_nodes(graph)]
        if together and replies[-1:] == together[-1:] and together[0] in replies:
            if graph is not step.scenario["root"]:
                return bool(theirs) and theirs[0]["source"] in step.names(graph)
            return not ours and reasons[0] != reasons[1] and (theirs or reasons[1] != COMPLETE)
    return False


@rule
def selector_candidates(step):
    """With `candidate_func`, a repeat is a fair answer to us, and AutoGen asks again."""
    for name, our, their in step.first_unequal_calls("SelectorGroupChat"):
        is_retry = [call and len(call["request"]["messages"]) > 1 for call in (our, their)]
        if "candidate_func" in step.part(name) and is_retry[1] and not is_retry[0]:
            return True
    return False


@rule
def selector_fallback(step):
    """After three unusable answers AutoGen repeats the last speaker, though that is not allowed."""
    for team in step.parts("SelectorGroupChat"):
        equal = [our for name, our, their in step.calls() if name == team["name"] and our == their]
        if equal and len(equal[-1]["request"]["messages"]) == 5:
            return "candidate_func" in team or "allow_repeated_speaker" not in team["options"]
    return False


@rule
def selector_func_counts(step):
    """AutoGen does not take `selector_func`'s choice, here always the first member, as the last speaker."""
    shared, _, theirs = step.parting()
    said = [*(message for each in step.earlier for message in each["stream"]), *shared]
    for team in step.parts("SelectorGroupChat"):
        if "selector_func" in team and "allow_repeated_speaker" not in team["options"]:
            first, everyone = step.names(team["members"][0]), step.names(team)
            spoke_last = [each["source"] in first for each in said if each["source"] in everyone][-1:] == [
                True
            ]
            goes_on = next((each["source"] in first for each in theirs if each["source"] in everyone), False)
            if (spoke_last and goes_on) or any(
                name == team["name"] for name, _, _ in step.first_unequal_calls()
            ):
                return True
    return False


@rule
def filter_order(step):
    """A filtered agent's model gets the same messages in another order."""
    filtered = {part["name"] for part in step.parts("MessageFilterAgent")}
    for name, our, their in step.first_unequal_calls():
        if name in filtered and our and their:
            ours, theirs = our["request"]["messages"], their["request"]["messages"]
            if ours != theirs and len(ours) == len(theirs) and all(each in theirs for each in ours):
                return True
    return False


@rule
def graph_loop_saved(step):
    """After a load in a loop, AutoGen's graph has lost the way back, and ends."""
    shared, ours, theirs = step.parting()
    only_theirs_ends = ours or step.theirs["stop_reason"] == COMPLETE != step.ours["stop_reason"]
    for graph in step.parts("GraphFlow"):
        inside = step.names(graph)
        loops = any(target < source for source, target, _, _ in graph["edges"])
        ends = shared and shared[-1]["source"] in inside and not (theirs and theirs[0]["source"] in inside)
        if loops and ends and only_theirs_ends and inside & step.speakers_before("reload"):
            return True
    return False


@rule
def society_of_swarm(step):
    return crashed(step, "The target  is not one of the participants")


@rule
def selector_event_known(step):
    return crashed(step, "SelectorEvent'> is not registered")


@rule
def chunks_not_counted(step):
    """AutoGen's run ends on a count of messages that takes in the chunks of an agent used as a tool."""
    shared, _, theirs = step.parting()
    inner = {name for delegate in delegates(step) for name in step.names(delegate)}
    chunks = any(each["source"] in inner and each["type"].endswith("ChunkEvent") for each in shared)
    counts = (
        all(side["stop_reason"] for side in (step.ours, step.theirs))
        and "count" in step.theirs["stop_reason"]
    )
    return chunks and counts and not theirs


@rule
def every_call_counts(step):
    """We stop at the tokens of all our calls, which are more than the messages show."""
    shared, ours, _ = step.parting()
    calls = sum(map(len, step.ours["requests"].values()))
    shown = sum(bool(message["models_usage"]) for message in shared)
    counted = f"total token count: {calls * USAGE['total_tokens']},"
    return not ours and calls > shown and counted in (step.ours["stop_reason"] or "")
