"""Where a browser may go."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any
from urllib.parse import urlsplit

from greenroom.state import ComponentBase

BLANK = "about:blank"

# These IPv6 networks end in an IPv4 address, which is where a packet goes: mapped, compatible and NAT64.
_CARRY_IPV4 = [ip_network(each) for each in ("::ffff:0:0/96", "::/96", "64:ff9b::/96")]


class AddressPolicy(ComponentBase[Any]):
    """By default, any public address over HTTP or HTTPS. The checks raise PermissionError and use no network.

    `allowed_hosts` narrows that to names and addresses such as `example.com` and `*.example.com`.
    `private_networks` opens addresses that are not public, such as `127.0.0.1` or `10.0.0.0/8`.
    `allow_files` opens `file:` URLs, and so every file that the process can read.
    """

    component_type = "address_policy"

    def __init__(
        self,
        allowed_hosts: Sequence[str] | None = None,
        *,
        private_networks: Sequence[str] = (),
        allow_files: bool = False,
    ) -> None:
        if isinstance(allowed_hosts, str) or isinstance(private_networks, str):
            raise TypeError("allowed_hosts and private_networks must be lists, not one string.")
        self._hosts = None if allowed_hosts is None else [_pattern(host) for host in allowed_hosts]
        self._networks = [ip_network(network) for network in private_networks]
        self._schemes = ("http", "https", "file") if allow_files else ("http", "https")

    def check_url(self, url: str) -> None:
        if url == BLANK:  # the browser's empty page, which no address serves
            return
        parts = urlsplit(url)
        if parts.scheme not in self._schemes:
            raise PermissionError(f"Only {', '.join(self._schemes)} addresses are allowed, not {url!r}.")
        if parts.scheme != "file":
            self.check_host(parts.hostname or "")

    def check_host(self, host: str) -> None:
        name = _canonical(host)
        if self._hosts is not None and not any(
            name.endswith(each[1:]) if each.startswith("*.") else name == each for each in self._hosts
        ):
            raise PermissionError(f"The host {host!r} is not among the allowed hosts.")

    def check_address(self, address: str) -> None:
        """Check one IP address, as written in a URL or as a name resolved to."""
        given = ip_address(address)
        target = _destination(given)
        if not _is_public(target) and not any(given in each or target in each for each in self._networks):
            raise PermissionError(f"{address} is a private address, which is not allowed.")


def _pattern(host: str) -> str:
    name = _canonical(host)
    if not name or (set(name.removeprefix("*.")) & set("*/:@ ") and not _is_address(name)):
        raise ValueError(f"Write a host like 'example.com' or '*.example.com', not like {host!r}.")
    return name


def _canonical(host: str) -> str:
    host = host.strip("[]").removesuffix(".")
    return str(ip_address(host)) if _is_address(host) else host.lower().encode("idna").decode()


def _is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def _destination(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    if isinstance(address, IPv4Address):
        return address
    if any(address in network for network in _CARRY_IPV4):
        return IPv4Address(address.packed[-4:])
    return address.sixtofour or address


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    return address.is_global and not (address.is_multicast or address.is_reserved or site_local)
