"""The graph that a `GraphFlow` follows, and a builder for it."""

from collections.abc import Callable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from inspect import iscoroutinefunction
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_serializer, model_validator

from greenroom.agents.messages import BaseChatMessage

from .._actors import Participant

Activation = Literal["all", "any"]
Predicate = Callable[[BaseChatMessage], bool]


class DiGraphEdge(BaseModel):
    """Followed if its source's reply holds the text `condition`, or satisfies it as a function.

    The edges to one target that share an `activation_group` make it ready once all of them, or any,
    have been followed.
    """

    model_config = ConfigDict(defer_build=True)

    target: str
    condition: str | Predicate | None = None
    condition_function: Predicate | None = Field(default=None, exclude=True)
    activation_group: str = ""
    activation_condition: Activation = "all"

    @model_validator(mode="after")
    def _fill_in(self) -> Self:
        if callable(self.condition):
            self.condition, self.condition_function = None, self.condition
        if iscoroutinefunction(self.condition_function):
            raise ValueError(f"The condition on the edge to {self.target!r} cannot be async.")
        self.activation_group = self.activation_group or self.target
        return self

    @field_serializer("condition")
    def _dump_condition(self, condition: object) -> object:
        """Left out, a function would load as an edge that is always followed. This fails to load instead."""
        return {"lost": "a function can't be dumped"} if self.condition_function else condition

    @property
    def is_conditional(self) -> bool:
        return self.condition is not None or self.condition_function is not None

    def check_condition(self, message: BaseChatMessage) -> bool:
        if self.condition_function is not None:
            return self.condition_function(message)
        return not isinstance(self.condition, str) or self.condition in message.to_model_text()


class DiGraphNode(BaseModel):
    """A participant and the edges from it. `activation` applies to the edges to it that name no group."""

    model_config = ConfigDict(defer_build=True)

    name: str
    edges: list[DiGraphEdge] = Field(default_factory=list)
    activation: Activation = "all"


class DiGraph(BaseModel):
    """It starts at `default_start_node`, or else at every node that no edge leads to."""

    model_config = ConfigDict(defer_build=True)

    nodes: dict[str, DiGraphNode]
    default_start_node: str | None = None

    def get_parents(self) -> dict[str, list[str]]:
        parents: dict[str, list[str]] = {name: [] for name in self.nodes}
        for source, edge in self._edges():
            parents[edge.target].append(source)
        return parents

    def get_start_nodes(self) -> set[str]:
        if self.default_start_node:
            return {self.default_start_node}
        return {name for name, parents in self.get_parents().items() if not parents}

    def get_leaf_nodes(self) -> set[str]:
        return {name for name, node in self.nodes.items() if not node.edges}

    def get_has_cycles(self) -> bool:
        return bool(_cycle(self.get_parents()))

    def has_cycles_with_exit(self) -> bool:
        """Whether there is a cycle. Raises `ValueError` if one has no conditional edge."""
        certain: dict[str, list[str]] = {}
        for source, edge in self._edges():
            if not edge.is_conditional:
                certain.setdefault(edge.target, []).append(source)
        if endless := _cycle(certain):
            raise ValueError(f"Cycle detected without exit condition: {' -> '.join(endless)}")
        return self.get_has_cycles()

    def get_remaining_map(self) -> dict[str, dict[str, int]]:
        """The number of edges to each node, by activation group."""
        counts: dict[str, dict[str, int]] = {}
        for _, edge in self._edges():
            groups = counts.setdefault(edge.target, {})
            groups[edge.activation_group] = groups.get(edge.activation_group, 0) + 1
        return counts

    def graph_validate(self) -> None:
        """Raise `ValueError` unless a team can follow this graph."""
        if not self.nodes:
            raise ValueError("Graph has no nodes.")
        named = {edge.target for _, edge in self._edges()} | set(filter(None, [self.default_start_node]))
        if unknown := named - self.nodes.keys():
            raise ValueError(f"The graph refers to nodes that it does not have: {sorted(unknown)}")
        if not self.get_start_nodes():
            raise ValueError("Graph must have at least one start node: set an entry point.")
        if not self.get_leaf_nodes():
            raise ValueError("Graph must have at least one leaf node")
        for name, node in self.nodes.items():
            if len({edge.is_conditional for edge in node.edges}) > 1:
                raise ValueError(f"Node {name!r} has a mix of conditional and unconditional edges.")
        rules: dict[tuple[str, str], Activation] = {}
        for _, edge in self._edges():
            target, group, rule = edge.target, edge.activation_group, edge.activation_condition
            if rules.setdefault((target, group), rule) != rule:
                raise ValueError(f"Conflicting activation conditions for target {target!r} group {group!r}")
        self.has_cycles_with_exit()

    def _edges(self) -> Iterator[tuple[str, DiGraphEdge]]:
        return ((name, edge) for name, node in self.nodes.items() for edge in node.edges)


class DiGraphBuilder:
    """Add each node, then the edges between them. A node is given as its participant or by name."""

    def __init__(self) -> None:
        self.nodes: dict[str, DiGraphNode] = {}
        self.agents: dict[str, Participant] = {}
        self._entry: str | None = None

    def add_node(self, agent: Participant, activation: Activation = "all") -> Self:
        self.nodes.setdefault(agent.name, DiGraphNode(name=agent.name, activation=activation))
        self.agents.setdefault(agent.name, agent)
        return self

    def add_edge(
        self,
        source: Participant | str,
        target: Participant | str,
        condition: str | Predicate | None = None,
        activation_group: str | None = None,
        activation_condition: Activation | None = None,
    ) -> Self:
        self.nodes[self._name(source, "Source")].edges.append(
            DiGraphEdge(
                target=self._name(target, "Target"),
                condition=condition,
                activation_group=activation_group or "",
                activation_condition=activation_condition or "all",
            )
        )
        return self

    def add_conditional_edges(
        self, source: Participant | str, condition_to_target: Mapping[str, Participant | str]
    ) -> Self:
        for condition, target in condition_to_target.items():
            self.add_edge(source, target, condition)
        return self

    def set_entry_point(self, name: Participant | str) -> Self:
        self._entry = self._name(name, "Start")
        return self

    def build(self) -> DiGraph:
        graph = DiGraph(nodes=self.nodes, default_start_node=self._entry)
        graph.graph_validate()
        return graph

    def get_participants(self) -> list[Participant]:
        return list(self.agents.values())

    def _name(self, node: Participant | str, role: str) -> str:
        name = node if isinstance(node, str) else node.name
        if name not in self.nodes:
            raise ValueError(f"{role} node {name!r} must be added before it is used.")
        return name


def _cycle(parents: Mapping[str, list[str]]) -> list[str]:
    try:
        TopologicalSorter(parents).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []
