"""The ways to reach PostgreSQL: its URLs, a pooler, and a server with limits."""

import asyncio
import subprocess

import pytest

from greenroom.state import ConversationBusyError, StoreError, open_store
from greenroom.teams import Conversation
from support.cli import TASK, TEAMS, cli, start
from support.desk import Desk
from support.postgres import find_binaries
from support.programs import free_port
from support.stores import execute, until

NAME = "a b+c'd#"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def url(postgres):
    return postgres.new_database()


async def ticket(store, id):
    async with Conversation(Desk().team(), store, id) as chat:
        await chat.run(task="Refund order 7")


@pytest.mark.parametrize(
    "form",
    [
        "{url}?application_name=a%20b+c'd#",
        "{url}?channel_binding=prefer&connect_timeout=10&gssencmode=disable&sslmode=prefer&{name}",
        "{url}?keepalives=1&keepalives_idle=30&tcp_user_timeout=9000&client_encoding=UTF8&sslsni=1&{name}",
        "{url}?options=-c%20search_path%3Dpublic&target_session_attrs=read-write&fallback_{name}",
        "postgres://postgres:p#a?ss@127.0.0.1:{closed},127.0.0.1:{port}/{database}?{name}",
        "postgresql://?hostaddr=127.0.0.1&port={port}&user=postgres&dbname={database}&{name}",
        "postgresql://nobody@127.0.0.1:{closed}/other?port={port}&user=postgres&dbname={database}&{name}",
        r"host=127.0.0.1 port = {port} user=postgres dbname='{database}' application_name='a b+c\'d#'",
    ],
)
async def test_a_location_means_what_it_means_to_psql(postgres, url, form):
    database = url.rpartition("/")[2]
    name = "application_name=a%20b%2Bc%27d%23"
    location = form.format(url=url, port=postgres.port, closed=free_port(), database=database, name=name)
    query = "SELECT current_user || ' ' || current_database() || ' ' || current_setting('application_name')"
    psql = subprocess.run(
        [find_binaries() / "psql", "-XAtc", query, location], capture_output=True, text=True
    )
    assert psql.stdout.startswith(f"postgres {database} ")
    async with open_store(location) as store, store.journal("t"):
        [[found]] = await store._database.fetch(query)
    assert found == f"postgres {database} {NAME}"


@pytest.mark.parametrize(
    ("form", "complaint"),
    [
        ("{url}?password=secret&channel_binding=require", "cannot honour channel_binding"),
        ("{url}?password=secret&connect_timeout=soon", "not valid"),
        ("{url}?secret", "not valid"),
        ("{url}?password=secret&sslmode=require", "rejected SSL"),
        ("{url}?password=secret&colour=red", "colour"),
        ("postgresql://user:secret@127.0.0.1:99999/db", "not valid"),
        ("host=127.0.0.1 password='secret", "not valid"),
    ],
)
async def test_a_location_that_cannot_be_honoured_is_refused_without_its_password(url, form, complaint):
    with pytest.raises(StoreError, match=complaint) as caught:
        await open_store(form.format(url=url)).__aenter__()
    assert "secret" not in str(caught.value)


async def test_a_location_may_name_a_service(postgres, url, tmp_path, monkeypatch):
    database = url.rpartition("/")[2]
    (file := tmp_path / "services").write_text(
        f"[desk]\nhost=127.0.0.1\nport={postgres.port}\nuser=postgres\ndbname={database}\n"
    )
    monkeypatch.setenv("PGSERVICEFILE", str(file))
    async with open_store("service=desk") as store:
        assert (await store._database.fetch("SELECT current_database()"))[0][0] == database


def test_the_command_line_never_prints_a_password(postgres, url, tmp_path):
    address = f"host=127.0.0.1 user=postgres password=secret dbname={url.rpartition('/')[2]} port="
    assert "secret" not in cli("show", "t", "--store", f"{address}{free_port()}").failed(6)
    (tmp_path / "crew.py").write_text(TEAMS)
    with start("run", f"{tmp_path}/crew.py:careful", TASK, "--store", f"{address}{postgres.port}") as run:
        _, advice = run.communicate()
    assert "--store URL" in advice
    assert "secret" not in advice


async def test_pgbouncer_works_with_its_defaults(postgres):
    direct = postgres.new_database()
    with postgres.pgbouncer() as port:
        pooled = direct.replace(f":{postgres.port}/", f":{port}/")
        for id in ("first", "on reused connections"):
            async with open_store(pooled) as store, open_store(pooled) as rival:
                await ticket(store, id)
                async with store.journal(id):
                    with pytest.raises(ConversationBusyError):
                        await ticket(rival, id)
                await ticket(rival, id)
    assert await execute(direct, "SELECT count(*) FROM greenroom_journals WHERE status = 'idle'") == [(2,)]


async def test_four_connections_are_enough(postgres):
    admin = postgres.new_database()
    await execute(admin, "CREATE ROLE frugal LOGIN CONNECTION LIMIT 4")
    await execute(admin, "GRANT ALL ON SCHEMA public TO frugal")
    async with open_store(admin.replace("postgres@", "frugal@"), outage_timeout=0) as store:
        await asyncio.gather(*(store.conversations() for _ in range(10)))
        await asyncio.gather(*(ticket(store, f"t{number}") for number in range(10)))
        assert len(await store.conversations(status="idle")) == 10


async def test_a_server_that_ends_idle_sessions_leaves_the_leases_alone(postgres):
    admin = postgres.new_database()

    async def have_ended():
        return not await execute(admin, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'idler'")

    async with (
        open_store(f"{admin}?application_name=idler&idle_session_timeout=200") as store,
        store.journal("t") as journal,
    ):
        await until(have_ended)
        await journal.signal("still here", None)
