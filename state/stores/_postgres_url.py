"""Turns the URLs and `key=value` strings of libpq, and so of `psql`, into asyncpg's arguments."""

import random
import re
import ssl
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode

from .._errors import StoreError

_CONNECT_SECONDS = 10
_START = re.compile(
    r"postgres(ql)?://|\s*(host|hostaddr|port|dbname|user|password|passfile|service|options|application_name"
    r"|connect_timeout|channel_binding|target_session_attrs|ssl\w+|keepalives\w*)\s*="
)
_URL = re.compile(
    r"\w+://(?:(?P<user>[^:@/]*)(?::(?P<password>[^@/]*))?@)?(?P<hosts>[^/?]*)"
    r"(?:/(?P<dbname>[^?]*))?(?:\?(?P<query>.*))?",
    re.DOTALL,
)
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]*))(?::(.*))?")
_PAIR = re.compile(r"\s*(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|(?!')((?:[^\s\\]|\\.)*))\s*")

# These tune libpq itself. asyncpg would send them to the server, which refuses them.
_WITHOUT_EFFECT = {
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout"),
    *("client_encoding", "gssdelegation", "sslcompression", "sslsni", "max_protocol_version"),
}
# Safeguards that asyncpg lacks, each with the values that don't demand it.
_UNSUPPORTED = {
    "channel_binding": {"disable", "prefer"},
    "gssencmode": {"disable", "prefer"},
    "sslcertmode": {"allow"},
    "min_protocol_version": {"3.0"},
    "require_auth": set(),
    "requirepeer": set(),
    "sslcrldir": set(),
}


def is_postgres(location: str) -> bool:
    return bool(_START.match(location))


def connect_arguments(location: str) -> dict[str, Any]:
    """Errors never quote `location`, which may hold a password."""
    try:
        url = _URL.fullmatch(location)
        options = _parse_url(url) if url else _parse_pairs(location)
        return _translate({key: value for key, value in options.items() if value})
    except ValueError:
        raise StoreError("The PostgreSQL URL is not valid") from None


def database_name(arguments: dict[str, Any]) -> str:
    """Its hosts, ports and name as far as `connect_arguments` gives them, and no credentials."""
    hosts, ports = (",".join(map(str, sorted(set(arguments[key] or ())))) for key in ("host", "port"))
    options = dict(parse_qsl(arguments["dsn"].partition("?")[2]))
    return f"{hosts}{ports and ':'}{ports}/{options.get('dbname') or options.get('service', '')}"


def _parse_url(url: re.Match[str]) -> dict[str, str]:
    options = {key: unquote(url[key] or "") for key in ("user", "password", "dbname")}
    hosts, ports = [], []
    for address in url["hosts"].split(","):
        if not (parts := _HOST.fullmatch(address)):
            raise ValueError
        hosts.append(unquote(parts[1] or parts[2]))
        ports.append(unquote(parts[3] or ""))
    options["host"] = ",".join(hosts)
    options["port"] = ",".join(ports) if any(ports) else ""
    for pair in filter(None, (url["query"] or "").split("&")):
        key, value = pair.split("=", 1)
        # To libpq a plus is itself, but in `options` it can only be `urlencode`'s space.
        options[unquote(key)] = unquote(value.replace("+", " ") if key == "options" else value)
    return options


def _parse_pairs(text: str) -> dict[str, str]:
    options, position = {}, 0
    while position < len(text):
        if not (pair := _PAIR.match(text, position)):
            raise ValueError
        options[pair[1]] = re.sub(r"\\(.)", r"\1", pair[2] or pair[3] or "")
        position = pair.end()
    return options


def _translate(options: dict[str, str]) -> dict[str, Any]:
    for key, harmless in _UNSUPPORTED.items():
        if key in options and options.pop(key) not in harmless:
            raise StoreError(
                f"The PostgreSQL driver, asyncpg, cannot honour {key} as it is set. "
                "Leave it out, and use sslmode=verify-full to be sure of the server."
            )
    if name := options.pop("fallback_application_name", None):
        options.setdefault("application_name", name)
    if options.pop("requiressl", None) == "1":
        options.setdefault("sslmode", "require")
    if options.pop("ssl", None) == "true":
        options.setdefault("sslmode", "require")
    if options.get("sslrootcert") == "system":
        paths = ssl.get_default_verify_paths()
        options["sslrootcert"] = paths.cafile or paths.openssl_cafile
        options["sslmode"] = "verify-full"  # anyone can get a certificate from these
    timeout = int(options.pop("connect_timeout", 0))
    hosts, ports = _take_addresses(options)
    rest = {key: value for key, value in options.items() if key not in _WITHOUT_EFFECT}
    return {
        "dsn": f"postgresql://?{urlencode(rest)}",
        "host": hosts or None,
        "port": ports or None,
        "timeout": timeout if timeout > 0 else _CONNECT_SECONDS,
    }


def _take_addresses(options: dict[str, str]) -> tuple[list[str], list[int]]:
    names = options.pop("host", "")
    names = options.pop("hostaddr", names)
    hosts = [name or "localhost" for name in names.split(",")] if names else []
    numbers = options.pop("port", "")
    ports = [int(number or 5432) for number in numbers.split(",")] if numbers else []
    if not all(0 < port < 2**16 for port in ports):
        raise ValueError
    if options.pop("load_balance_hosts", None) == "random":
        order = random.sample(range(len(hosts)), len(hosts))
        hosts = [hosts[index] for index in order]
        if len(ports) == len(hosts):
            ports = [ports[index] for index in order]
    return hosts, ports
