"""Standard protocols in front of a served team. Each loads its package only when it is asked for."""

from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from importlib import import_module

from fastapi import FastAPI

from greenroom.runtime import needs_extra

_MODULES = {"ag-ui": "._ag_ui", "a2a": "._a2a", "openai": "._openai", "mcp": "._mcp"}

Lifespan = Callable[[FastAPI], AbstractAsyncContextManager[None]]


def add_protocols(app: FastAPI, names: Iterable[str], *, has_teams: bool) -> list[Lifespan]:
    """Add their routes. Gives what the app must keep open for them while it serves."""
    lifespans = []
    if isinstance(names, str):
        raise TypeError(f"protocols is a list of names, such as [{names!r}]")
    for name in dict.fromkeys(names):
        if name not in _MODULES:
            raise ValueError(f"There is no protocol {name!r}. Choose from {', '.join(_MODULES)}.")
        if not has_teams:
            raise ValueError(f"The protocol {name!r} needs a team to serve")
        with needs_extra(name):
            module = import_module(_MODULES[name], __name__)
        # Each has a specification of its own.
        app.include_router(module.router, include_in_schema=False)
        if hasattr(module, "lifespan"):
            lifespans.append(module.lifespan)
    return lifespans
