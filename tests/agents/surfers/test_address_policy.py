"""Decisions only: nothing here looks up a name or opens a connection."""

import pytest

from greenroom.agents.surfers import AddressPolicy


@pytest.mark.parametrize(
    "address",
    [
        *["127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1"],
        *["224.0.0.1", "255.255.255.255", "::1", "::", "fe80::1", "fc00::1", "fec0::1", "ff02::1"],
        *["::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"],
    ],
)
def test_an_address_that_is_not_public_is_refused(address):
    with pytest.raises(PermissionError, match="private address"):
        AddressPolicy().check_address(address)


def allowed(check, values):
    passed = []
    for value in values:
        try:
            check(value)
        except PermissionError:
            continue
        passed.append(value)
    return passed


def test_public_addresses_and_opened_networks_pass():
    good = [
        "93.184.216.34",
        "2606:2800:220:1::1",
        "64:ff9b::93.184.216.34",
        "10.1.9.9",
        "::ffff:10.1.0.1",
        "::1",
    ]
    policy = AddressPolicy(private_networks=["10.1.0.0/16", "::1"])
    assert allowed(policy.check_address, [*good, "10.2.0.1", "127.0.0.1"]) == good


def test_hosts_match_whole_labels():
    policy = AddressPolicy(["Example.com", "*.example.org", "bücher.example", "[2001:db8::1]"])
    good = ["example.com", "EXAMPLE.com.:8080", "a.b.example.org", "xn--bcher-kva.example", "[2001:DB8:0::1]"]
    bad = [
        "www.example.com",
        "notexample.com",
        "example.com.test",
        "example.org",
        "example.com@other.test",
        "",
    ]
    assert allowed(lambda host: policy.check_url(f"https://{host}/"), good + bad) == good
    assert allowed(AddressPolicy([]).check_host, ["example.com"]) == []


def test_only_web_schemes_pass_unless_files_are_allowed():
    urls = [
        "http://example.com",
        "FILE:///a",
        "view-source:file:///a",
        "chrome://version",
        "javascript:1",
        "data:,a",
    ]
    assert allowed(AddressPolicy().check_url, urls) == urls[:1]
    assert allowed(AddressPolicy(allow_files=True).check_url, urls) == urls[:2]


@pytest.mark.parametrize("host", ["https://example.com", "example.com:80", "*", "ex*.com", ""])
def test_a_pattern_that_could_never_match_is_an_error(host):
    with pytest.raises(ValueError, match="Write a host like"):
        AddressPolicy([host])


def test_one_string_is_not_a_list():
    with pytest.raises(TypeError, match="must be lists"):
        AddressPolicy("example.com")
