"""Functions that an executor offers to the code it runs. They are read as source, and never run here."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")


@dataclass(frozen=True)
class Alias:
    """`name as alias`."""

    name: str
    alias: str


@dataclass(frozen=True)
class ImportFromModule:
    """`from module import ...`."""

    module: str
    imports: Sequence[str | Alias]

    def __post_init__(self) -> None:
        object.__setattr__(self, "imports", tuple(self.imports))


Import = str | ImportFromModule | Alias


@dataclass
class FunctionWithRequirementsStr:
    """The source of one function, with the packages and imports that it needs."""

    func: str
    python_packages: Sequence[str] = field(default_factory=list)
    global_imports: Sequence[Import] = field(default_factory=list)

    def __post_init__(self) -> None:
        _parse(self.func)


@dataclass
class FunctionWithRequirements(Generic[T, P]):
    """A function, with the packages and imports that it needs. It can still be called.

    Code that an executor runs gets it with `from functions import NAME`. The executor's
    `format_functions_for_prompt()` gives the signatures, for a system message. `from_str` makes one from
    source text.
    """

    func: Callable[P, T]
    python_packages: Sequence[str] = field(default_factory=list)
    global_imports: Sequence[Import] = field(default_factory=list)

    def __post_init__(self) -> None:
        update_wrapper(self, self.func, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.func(*args, **kwargs)

    @classmethod
    def from_callable(
        cls, func: Callable[P, T], python_packages: Sequence[str] = (), global_imports: Sequence[Import] = ()
    ) -> "FunctionWithRequirements[T, P]":
        return cls(func, list(python_packages), list(global_imports))

    @staticmethod
    def from_str(
        func: str, python_packages: Sequence[str] = (), global_imports: Sequence[Import] = ()
    ) -> FunctionWithRequirementsStr:
        return FunctionWithRequirementsStr(func, list(python_packages), list(global_imports))


def with_requirements(
    python_packages: Sequence[str] = (), global_imports: Sequence[Import] = ()
) -> Callable[[Callable[P, T]], FunctionWithRequirements[T, P]]:
    """A decorator that names the packages and imports that a function needs in an executor."""
    return lambda func: FunctionWithRequirements.from_callable(func, python_packages, global_imports)


Function = Callable[..., Any] | FunctionWithRequirementsStr


def packages_of(functions: Sequence[Function]) -> list[str]:
    return sorted({package for each in functions for package in getattr(each, "python_packages", ())})


def module_source(functions: Sequence[Function]) -> str:
    imports = [_statement(name) for each in functions for name in getattr(each, "global_imports", ())]
    head = "\n".join(["from __future__ import annotations", *dict.fromkeys(imports)])
    return "\n\n\n".join([head, *(ast.unparse(_definition(each)) for each in functions)]) + "\n"


def stub(function: Function) -> str:
    """The signature and the docstring."""
    node = _definition(function)
    node.body = [*(node.body[:1] if ast.get_docstring(node) else ()), ast.Expr(ast.Constant(...))]
    return ast.unparse(node)


def _definition(function: Function) -> ast.FunctionDef | ast.AsyncFunctionDef:
    is_text = isinstance(function, FunctionWithRequirementsStr)
    node = _parse(function.func if is_text else inspect.getsource(function))  # type: ignore[arg-type, union-attr]
    node.decorator_list = [d for d in node.decorator_list if "with_requirements(" not in ast.unparse(d)]
    return node


def _parse(source: str) -> ast.FunctionDef | ast.AsyncFunctionDef:
    try:
        body = ast.parse(textwrap.dedent(source)).body
    except SyntaxError as error:
        raise ValueError(f"The function's source is not valid Python: {error}") from error
    if len(body) != 1 or not isinstance(body[0], ast.FunctionDef | ast.AsyncFunctionDef):
        raise ValueError("The source must be exactly one `def`. Imports go in global_imports.")
    return body[0]


def _statement(name: Import) -> str:
    if isinstance(name, ImportFromModule):
        return f"from {name.module} import {', '.join(map(_clause, name.imports))}"
    return f"import {_clause(name)}"


def _clause(name: str | Alias) -> str:
    return name if isinstance(name, str) else f"{name.name} as {name.alias}"
