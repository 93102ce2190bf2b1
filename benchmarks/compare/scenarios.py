"""Draws a scenario from a seed: a team, its stop condition and what is done with it, as JSON data."""

import itertools
import random

KINDS = ["RoundRobinGroupChat", "SelectorGroupChat", "Swarm", "GraphFlow", "MagenticOneGroupChat"]
# Edges are (source, target, condition, activation group). A condition is a word to find, or "!word".
GRAPHS = {
    "chain": [(0, 1, None, None), (1, 2, None, None)],
    "branch": [(0, 1, "YES", None), (0, 2, "!YES", None)],
    "loop": [(0, 1, None, None), (1, 0, "!YES", None), (1, 2, "YES", None)],
    "inner loop": [(0, 1, None, "in"), (1, 2, None, None), (2, 1, "!YES", "back"), (2, 3, "YES", None)],
    "fan": [(0, 1, None, None), (0, 2, None, None)],
    "join": [(0, 1, None, None), (0, 2, None, None), (1, 3, None, None), (2, 3, None, None)],
    "uneven join": [(0, 1, None, None), (0, 3, None, None), (1, 2, None, None), (2, 3, None, None)],
}


def parallel_nodes(graph):
    """The indexes of the members that may speak in one turn."""
    after_start = [target for source, target, word, _ in graph["edges"] if source == 0 and word is None]
    return after_start if len(after_start) > 1 else []


def scenario(seed):
    return _Dice(seed).scenario(seed)


class _Dice(random.Random):
    def scenario(self, seed):
        self.numbers = itertools.count(1)
        root = self.assistant(self.name("agent"), 0) if self.chance(0.1) else self.team(0)
        steps = [self.run(root, first=True)]
        for _ in range(self.randint(0, 3)):
            between = self.choice([[], [], ["reload"], ["reload"], ["reset"], ["reload", "reset"]])
            steps += [{"do": each} for each in between] + [self.run(root, first="reset" in between)]
        return {"seed": seed, "root": root, "steps": steps}

    def chance(self, odds):
        return self.random() < odds

    def name(self, prefix):
        return f"{prefix}_{next(self.numbers)}"

    def some(self, odds, **options):
        return {key: value for key, value in options.items() if self.chance(odds)}

    def run(self, root, first):
        forms = ["text"] * 5 + ["list", "image"]
        if not first and root["kind"] != "MagenticOneGroupChat":
            forms += ["none"] * 3
        if root["kind"] == "Swarm":
            forms += ["handoff"] * 4
        return {
            "do": "run",
            "form": self.choice(forms),
            "text": f"<{self.name('task')}>" + (" DONE" if self.chance(0.03) else ""),
            "target": self.choice(root.get("members", [root]))["name"],
            "output_task_messages": self.chance(0.9),
        }

    def team(self, depth):
        kind, shape = self.choice(KINDS), self.choice(list(GRAPHS))
        size = max(edge[1] for edge in GRAPHS[shape]) + 1 if kind == "GraphFlow" else self.randint(2, 4)
        names = [self.name("agent") for _ in range(size)]
        if kind == "Swarm":
            members = [self.assistant(name, depth, [*names, "user"]) for name in names]
        else:
            teams = kind in ("RoundRobinGroupChat", "SelectorGroupChat")  # AutoGen's others refuse them
            members = [self.member(name, depth, names, teams) for name in names]
        team = {"kind": kind, "name": self.name("team"), "members": members, "options": {}}
        team["stop"] = self.condition(names)
        if kind == "Swarm" and self.chance(0.95):
            team["stop"] = ["|", team["stop"], ["HandoffTermination", "user"]]
        if self.chance(0.5):
            team["options"]["max_turns"] = self.randint(1, 3 if depth else 6)
        else:
            team["stop"] = ["|", team["stop"], ["MaxMessageTermination", self.randint(3, 5 if depth else 9)]]
        if kind == "GraphFlow":
            return team | {"edges": GRAPHS[shape], "any": shape == "join" and self.chance(0.3)}
        team["options"] |= self.some(0.3, emit_team_events=True)
        if kind == "MagenticOneGroupChat":
            team["options"] |= self.some(0.6, max_stalls=self.randint(1, 2))
        if kind == "SelectorGroupChat":
            team["options"] |= self.some(0.3, allow_repeated_speaker=True, model_client_streaming=True)
            team["options"] |= self.some(0.8, selector_prompt="{roles}\nOne of {participants}:\n{history}")
            team |= self.some(0.2, selector_func=True, candidate_func=True, context=self.context())
        return team

    def member(self, name, depth, names, may_be_team):
        roll = self.random()
        if roll < 0.12 and depth < 2 and may_be_team:
            return self.team(depth + 1) | {"name": name}
        if 0.12 <= roll < 0.18 and depth < 1:
            return {"kind": "SocietyOfMindAgent", "name": name, "team": self.team(depth + 1)}
        if 0.18 <= roll < 0.24:
            keep = {"source": self.choice(names), "position": self.choice(["first", "last"]), "count": 1}
            agent = self.assistant(name, depth)
            return {"kind": "MessageFilterAgent", "name": name, "agent": agent, "keep": keep}
        if 0.24 <= roll < 0.34:
            return {"kind": self.choice(["UserProxyAgent", "Counter"]), "name": name}
        return self.assistant(name, depth)

    def assistant(self, name, depth, peers=()):
        options = self.some(0.9, system_message=self.choice([f"You are {name}.", f"Be {name}.", None]))
        options |= self.some(
            0.3,
            model_client_stream=True,
            reflect_on_tool_use=self.chance(0.8),
            max_tool_iterations=self.randint(2, 3),
            tool_call_summary_format="{tool_name}({arguments}) = {result} {is_error}",
        )
        agent = {"kind": "AssistantAgent", "name": name, "options": options}
        agent["tools"] = self.sample(["add", "lookup", "fail"], self.choice([0, 0, 1, 2, 3]))
        if others := [peer for peer in peers if peer != name]:
            agent["handoffs"] = self.sample(others, self.randint(1, 2))
        agent |= self.some(0.25, context=self.context()) | self.some(0.1, structured=True, memory=True)
        if depth < 1 and self.chance(0.08):
            agent["delegate"] = self.choice([self.assistant(self.name("delegate"), 2), self.team(2)])
        return agent

    def context(self):
        if self.chance(0.6):
            return ["BufferedChatCompletionContext", self.choice([1, 2, 3, 5])]
        return ["HeadAndTailChatCompletionContext", self.randint(1, 3), self.randint(2, 4)]

    def condition(self, names, depth=0):
        if depth < 2 and self.chance(0.3):
            return [self.choice("|&"), self.condition(names, depth + 1), self.condition(names, depth + 1)]
        return self.choice(
            [
                ["MaxMessageTermination", self.randint(1, 8), self.chance(0.4)],
                ["TextMentionTermination", "DONE"],
                ["TextMentionTermination", "DONE", self.sample(names, 2)],
                ["TokenUsageTermination", self.randint(20, 150)],
                ["SourceMatchTermination", self.sample(names, 1)],
                ["TextMessageTermination", self.choice(names)],
                ["HandoffTermination", self.choice(names)],
                ["FunctionCallTermination", self.choice(["add", "lookup", "fail"])],
                ["StopMessageTermination"],
                ["FunctionalTermination"],
            ]
        )
