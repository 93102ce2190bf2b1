"""Clients share the trusted certificates, since a host may build a client for each conversation."""

import ssl

import pytest

from support.model_calls import ask
from support.model_server import ModelServer


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_certificates_are_read_once_and_again_when_the_environment_names_others(monkeypatch, tmp_path):
    read = []
    monkeypatch.setattr(
        ssl.SSLContext, "load_verify_locations", lambda self, file, *others: read.append(file)
    )
    files = [str(tmp_path / name) for name in ("old.pem", "new.pem")]
    with ModelServer(*["Hello."] * 4) as server:
        for file in sorted(files * 2, reverse=True):
            monkeypatch.setenv("SSL_CERT_FILE", file)
            await server.client().create(ask())
    assert read == files
