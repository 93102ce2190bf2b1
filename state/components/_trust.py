"""What the load in progress may do. It reaches the loads that a class's own code starts."""

from contextvars import ContextVar

from ._model import ConfigError

# None outside a load.
is_trusted: ContextVar[bool | None] = ContextVar("config_is_trusted", default=None)

# Whether the config of the component being built had a secret of its own, and has lost it.
lost_secret: ContextVar[bool] = ContextVar("config_lost_secret", default=False)


def may_borrow_secrets() -> bool:
    """Whether what is being built may send the environment's secrets to an address that it was given."""
    return is_trusted.get() is not False and not lost_secret.get()


def need_trust(risk: str) -> None:
    if not is_trusted.get():
        raise ConfigError(
            f"{risk}. If you trust this config as you would a program, "
            "pass trusted=True to load_component, or --trusted to the greenroom command"
        )
