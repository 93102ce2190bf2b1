"""Which credentials a server is sent."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic import SecretStr

from greenroom.state._internal import may_borrow_secrets

NO_KEY = "no-key"  # for an SDK that insists on one. It is never sent


@dataclass(frozen=True)
class Access:
    """`headers` go on top of the SDK's, where None removes one. `advice` explains a refusal of them."""

    key: str | None = field(default=None, repr=False)
    headers: dict[str, str | None] = field(default_factory=dict, repr=False)
    advice: str = ""


def read_key(key: str | SecretStr | None) -> str | None:
    text = (key.get_secret_value() if isinstance(key, SecretStr) else key or "").strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("The key has a character that cannot be sent in an HTTP header.")
    return text or None


def may_use_environment(address: str | None, home: str | None) -> bool:
    """Whether credentials from the environment, which are meant for `home`, may go to `address`."""
    return not address or address.rstrip("/") == (home or "").rstrip("/") or may_borrow_secrets()


def headers_in(variable: str) -> list[str]:
    """The names of the headers that an SDK reads from this variable."""
    return [
        line.partition(":")[0].strip() for line in os.environ.get(variable, "").split("\n") if ":" in line
    ]


def openai_headers() -> list[str]:
    """What the openai SDK adds to a request from the environment."""
    return ["OpenAI-Organization", "OpenAI-Project", *headers_in("OPENAI_CUSTOM_HEADERS")]


def grant(
    given: str | SecretStr | None,
    variable: str,
    *,
    borrow: bool,
    ambient: Iterable[str],
    own: Iterable[str],
    header: str = "Authorization",
) -> Access:
    """The key that was `given` or else, if the client may `borrow` it, the one in `variable`.

    Of the headers that the SDK takes from the environment (`ambient`), a client that may not borrow keeps
    only those that it sets itself (`own`).
    """
    key = read_key(os.environ.get(variable) if given is None and borrow else given)
    ambient = {name.lower() for name in ambient}
    withheld = set() if borrow else set(ambient)
    if key is None:
        # A client that was told nothing may still authenticate through the environment's headers.
        withheld |= {"authorization", header.lower()} - (ambient if given is None else set())
    headers: dict[str, str | None] = dict.fromkeys(withheld - {name.lower() for name in own})
    if key and header.lower() in headers:
        headers[header.lower()] = f"Bearer {key}" if header == "Authorization" else key
    if key or given is not None:
        return Access(key, headers)
    if borrow:
        return Access(None, headers, f"No key was sent: pass api_key or set {variable}.")
    advice = (
        f"No key was sent, as {variable} does not go to a server that only a config names. Put api_key in "
        "the config, name the server in the environment too, or load a config that has no masked key "
        "with trusted=True."
    )
    return Access(None, headers, advice)
