"""Public names that load on first use."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def load_on_use(
    package: str, *modules: str, **homes: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, which find the rest of its `__all__` in `modules`, in order.

    `homes` gives the module of a name that should not have to load all those before it.

    Import the same names under `TYPE_CHECKING`, for type checkers and editors.
    """
    names = vars(sys.modules[package])

    def find(name: str) -> Any:
        if name in names.get("__all__", ()):
            for module in [homes[name]] if name in homes else modules:
                if name in (found := vars(import_module(module, names["__package__"]))):
                    return names.setdefault(name, found[name])
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find, lambda: sorted({*names, *names["__all__"]})
