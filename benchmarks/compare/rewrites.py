"""Allowed differences of wording or form. docs/background/autogen.md explains each under its name here.

Each rule edits its own difference out of a step, and all the rest must still match.
"""

import re

from scenarios import parallel_nodes
from server import MALFORMED

REWRITES = {}
ORCHESTRATOR = "MagenticOneOrchestrator"


def rule(function):
    return REWRITES.setdefault(function.__name__.replace("_", "-"), function)


def facts(text):
    """What a prompt quotes of the scenario: its scripted texts and its roster."""
    return " ".join(sorted(set(re.findall(r"<[\w.]+>|\w+: About \w+\.", text))))


def reword(value, pattern, replacement):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, str):
            value[key] = re.sub(pattern, replacement, item, flags=re.S)
        elif isinstance(item, dict | list):
            reword(item, pattern, replacement)


def errors_differ_by(step, our_kind, words):
    """Take the errors as equal if ours is an `our_kind` and both match the pattern `words`."""
    ours, theirs = step.ours["error"], step.theirs["error"]
    if (
        ours
        and theirs
        and our_kind in ours["kinds"]
        and all(re.search(words, e["text"]) for e in (ours, theirs))
    ):
        step.ours["error"] = theirs


@rule
def assistant_prompt(step):
    reword(step.ours, r"^You are a capable assistant\..*TERMINATE\.$", "(default)")
    reword(step.theirs, r"^You are a helpful AI assistant\..*TERMINATE.*completed\.$", "(default)")


@rule
def handoff_wording(step):
    reword(step.ours, r"^Pass the conversation to (\w+)\.$", r"Handoff to \1.")
    reword(step.theirs, r"(Transferred to (\w+)), adopting the role of \2 immediately", r"\1")
    reword(step.ours, r"(Transferred to \w+), who takes over from here", r"\1")


@rule
def memory_wording(step):
    reword(step.theirs, r"^\nRelevant memory content [^\n]*(.*)\n$", r"You remember, oldest first:\1")


@rule
def selector_image(step):
    for _, their in step.requests("SelectorGroupChat"):
        reword(their, r"\['(<\w+>[ \w]*)', <autogen_core[^>]*>\]", r"\1\n<image>")


@rule
def selector_prompts(step):
    """The default prompt, which greenroom splits in two, and the words that ask for another try."""
    for our, their in step.requests("SelectorGroupChat"):
        if our["messages"][0]["content"].startswith("Classify the conversation"):
            our["messages"][0]["content"] += our["messages"].pop(1)["content"]
            for side in our, their:
                side["messages"][0]["content"] = facts(side["messages"][0]["content"])
        for retry in our["messages"][2::2] + their["messages"][2::2]:
            retry["content"] = "(again)"


@rule
def orchestrator_prompts(step):
    for side, opening in (step.ours, "Our task:"), (step.theirs, "\nWe are working to"):
        innermost = rf"{opening}(?:(?!{opening}).)*?plan[^<]*<[\w.]+> noted\n*"
        for _ in range(3):  # an inner team's brief quotes the outer one's
            reword(side, innermost, lambda match: f"(brief: {facts(match[0])})")
    for pair in step.requests("MagenticOneGroupChat"):
        for request in pair:
            for message in request["messages"]:
                if message["content"][:7] == "(brief:":  # greenroom has the user open the talk
                    message.update(role="user", name=ORCHESTRATOR)
                elif message.get("name") == ORCHESTRATOR:
                    message["content"] = facts(message["content"])
            if form := request.get("response_format"):
                form["json_schema"] = sorted(form["json_schema"]["schema"]["properties"])


@rule
def selector_schema(step):
    for our, _ in step.requests("SelectorGroupChat"):
        our.pop("response_format", None)


@rule
def stream_usage(step):
    for our, _ in step.requests():
        if our.get("stream") and our.get("stream_options") == {"include_usage": True}:
            del our["stream_options"]


@rule
def usage_cost(step):
    for message in step.ours["stream"] + (step.ours["result"] or []):
        for name in "model", "cost_usd":
            (message.get("models_usage") or {}).pop(name, None)


@rule
def malformed_arguments(step):
    for _, their in step.requests():
        for message in their["messages"]:
            for call in message.get("tool_calls", ()):
                if call["function"]["arguments"] == MALFORMED:
                    call["function"]["arguments"] = "{}"


@rule
def reflection_tools(step):
    for our, their in step.requests("AssistantAgent"):
        if our.get("tool_choice") == "none" and "tools" not in their:
            del our["tools"], our["tool_choice"]


@rule
def whole_thought(step):
    reword(step.theirs, r"^(agent_\d+|delegate_\d+)(\.\d+> hmm)", r"<\1\2")


@rule
def skipped_count(step):
    """AutoGen leaves out of its count the call that ends the head and the results that start the tail."""
    for our, their in step.requests():
        for pair in zip(our["messages"], their["messages"], strict=False):
            if all(message.get("name") == "System" for message in pair):
                true, told = (int(message["content"].split()[1]) for message in pair)
                if true - told in (1, 2):
                    pair[1]["content"] = pair[0]["content"]


@rule
def parallel_replies(step):
    """The same replies in the same order, and the same other messages, but ours come at the turn's end."""
    nodes = {graph["members"][i]["name"] for graph in step.parts("GraphFlow") for i in parallel_nodes(graph)}

    def is_reply(message):
        return message["source"] in nodes and message["type"].endswith("Message")

    for key in "stream", "result":
        ours, theirs = step.ours[key] or [], step.theirs[key] or []
        for end in range(1, min(len(ours), len(theirs)) + 1):
            if nodes and sorted(ours[:end], key=is_reply) == sorted(theirs[:end], key=is_reply):
                ours[:end] = theirs[:end]


@rule
def agent_error(step):
    errors_differ_by(step, "AgentError", "scripted failure")
    # A team that fails as a tool gives its error as the tool's result.
    reword(step.ours, r"ModelRequestError: [^\n]*scripted failure \(HTTP 400\)( \(in \w+\))+\n*", "(failed)")
    reword(
        step.theirs, r"BadRequestError: [^\n]*scripted failure\nTraceback.*scripted failure\n*", "(failed)"
    )


@rule
def model_error(step):
    errors_differ_by(step, "ModelError", "scripted failure")


@rule
def speaker_error(step):
    errors_differ_by(step, "SpeakerError", "target user is not one of the participants|AssertionError: $")
