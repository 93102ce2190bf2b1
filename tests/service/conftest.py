import pytest

from greenroom.service import Limits, create_app
from support.served import TEAMS, hosting


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GREENROOM_TOKEN", raising=False)


@pytest.fixture
def client():
    with hosting(create_app(TEAMS, store="runs.db", limits=Limits(shutdown_seconds=0.1))) as client:
        yield client
