"""A team that follows a graph."""

from collections.abc import Sequence
from typing import Unpack

from greenroom.agents.messages import AnyMessage, BaseChatMessage
from greenroom.state import GraphManagerState, StateError

from .._actors import Participant
from .._policy import Floor, SpeakerPolicy
from .._team import BaseGroupChat, TeamOptions
from ._digraph import DiGraph, DiGraphEdge


class _Flow(SpeakerPolicy[GraphManagerState]):
    manager_name = "GraphManager"

    def __init__(self, graph: DiGraph, is_bounded: bool) -> None:
        self._edges = {name: list(node.edges) for name, node in graph.nodes.items()}
        self._eager = {name for name, node in graph.nodes.items() if node.activation == "any"}
        self._starts = list(filter(graph.get_start_nodes().__contains__, graph.nodes))
        self._sizes = graph.get_remaining_map()
        self._may_never_end = graph.get_has_cycles() and not is_bounded
        super().__init__(self._start())

    def admit(self, task: Sequence[BaseChatMessage], thread: Sequence[AnyMessage]) -> None:
        if self._may_never_end:
            raise ValueError("A termination condition or max_turns is required for a graph with a cycle.")

    async def select(self, floor: Floor) -> Sequence[str]:
        return self._open_turn()

    async def could_choose(self, speakers: Sequence[str], thread: Sequence[AnyMessage]) -> bool:
        return set(self._open_turn()) == set(speakers)

    def observe(self, speaker: str | None, messages: Sequence[AnyMessage]) -> None:
        if speaker is None:
            return
        self.state.ready.remove(speaker)
        reply = next((each for each in reversed(messages) if isinstance(each, BaseChatMessage)), None)
        for edge in self._edges[speaker]:
            if not edge.is_conditional or (reply is not None and edge.check_condition(reply)):
                self._follow(edge)

    def conclude(self) -> str | None:
        if self.state.ready:
            return None
        self.state = self._start()
        return "Digraph execution is complete"

    def validate(self) -> None:
        if unknown := set(self.state.ready) - self._edges.keys():
            raise StateError(f"the graph has no node {min(unknown)!r}", "ready")

    def recover(self, thread: Sequence[AnyMessage]) -> None:
        saved, self.state = self.state, self._start()
        if not saved.ready:  # as AutoGen leaves it during a turn, and always before 0.6
            self._retrace(thread)
            return
        self.state.ready = saved.ready
        for node, sizes in self._sizes.items():
            for group, size in sizes.items():
                self.state.remaining[node][group] = saved.remaining.get(node, {}).get(group, size)
                self.state.enqueued_any[node][group] = saved.enqueued_any.get(node, {}).get(group, False)

    def _start(self) -> GraphManagerState:
        idle = {node: dict.fromkeys(groups, False) for node, groups in self._sizes.items()}
        return GraphManagerState(remaining=self._sizes, enqueued_any=idle, ready=self._starts)

    def _open_turn(self) -> list[str]:
        """Those who are ready. The groups that made them so start to count again."""
        speakers = list(dict.fromkeys(self.state.ready))  # one that is ready twice has the next turn too
        for node in speakers:
            for group, size in self._sizes.get(node, {}).items():
                self.state.enqueued_any[node][group] = False
                if self.state.remaining[node][group] <= 0:
                    self.state.remaining[node][group] = size
        return speakers

    def _follow(self, edge: DiGraphEdge) -> None:
        node, group = edge.target, edge.activation_group
        if edge.activation_condition == "any" or (group == node and node in self._eager):
            fires = not self.state.enqueued_any[node][group]
            self.state.enqueued_any[node][group] = True
        else:
            self.state.remaining[node][group] -= 1
            fires = self.state.remaining[node][group] == 0
        if fires:
            self.state.ready.append(node)

    def _retrace(self, thread: Sequence[AnyMessage]) -> None:
        speaking: set[str] = set()
        for message in thread:
            if isinstance(message, BaseChatMessage) and message.source in self.state.ready:
                if message.source not in speaking:
                    speaking = set(self._open_turn())
                speaking.remove(message.source)
                self.observe(message.source, [message])
                self.conclude()


class GraphFlow(BaseGroupChat):
    """In each turn, all the nodes that are ready speak at once. The run ends when none is.

    The graph decides who speaks, not who hears: every participant gets every message.

    A node with several edges into it waits for all of them. With `activation_condition="any"`, each edge
    makes it ready. Edges with different values of `activation_group` are separate ways in, so give a group of
    its own to the edge that loops back to such a node.
    """

    def __init__(
        self, participants: Sequence[Participant], graph: DiGraph, **options: Unpack[TeamOptions]
    ) -> None:
        graph.graph_validate()
        if missing := graph.nodes.keys() - {each.name for each in participants}:
            raise ValueError(f"These nodes of the graph are not participants: {sorted(missing)}")
        limits = options.get("termination_condition"), options.get("max_turns")
        super().__init__(participants, _Flow(graph, limits != (None, None)), **options)
        self._greenroom_graph = graph
