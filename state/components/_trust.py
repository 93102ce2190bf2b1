"""What the load in progress may do. It reaches the loads that a class's own code starts."""

from contextvars import ContextVar

from ._model import ConfigError

# None outside a load.
is_trusted: ContextVar[bool | None] = ContextVar("config_is_trusted", default=None)


def need_trust(risk: str) -> None:
    if not is_trusted.get():
        raise ConfigError(
            f"{risk}. If you trust this config as you would a program, "
            "pass trusted=True to load_component, or --trusted to the greenroom command"
        )
