"""The order desk, under `uvicorn --workers 2`."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from support.model_server import ModelServer
from support.programs import child_environment, free_port

EXAMPLES = Path(__file__).parents[3] / "examples"


def wait_for(condition):
    deadline = time.monotonic() + 90
    while True:
        with suppress(httpx2.TransportError):
            if condition():
                return
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def desk(folder, model, hold_seconds):
    """A client whose every request may reach either worker. The block ends in `kill -9` of them all."""
    port = free_port()
    app = EXAMPLES / "order_desk.py"
    command = [sys.executable, "-m", "uvicorn", f"{app.stem}:app", "--app-dir", app.parent, "--workers", "2"]
    command += ["--port", str(port), "--log-level", "warning", "--timeout-worker-healthcheck", "90"]
    settings = {"MODEL": "scripted", "OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "test-key"}
    environment = child_environment(**settings, HOLD_SECONDS=str(hold_seconds))
    address = f"http://127.0.0.1:{port}"
    with (
        httpx2.Client(
            base_url=address, headers={"connection": "close"}, timeout=90, trust_env=False
        ) as client,
        subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as server,
    ):
        try:
            yield client
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_two_workers_oversell_nothing_and_carry_on_after_a_kill(tmp_path):
    asked, killed, workers = threading.Event(), threading.Event(), set()
    tea, coffee = (json.dumps({"product": product, "boxes": 3}) for product in ("tea", "coffee"))

    def slowly(body):
        asked.set()
        killed.wait()
        return coffee

    def place(id):
        return client.put(f"/orders/{id}", json={"text": "Three boxes, please"})

    def boxes(product):
        stock = client.get(f"/stock/{product}").json()
        workers.add(stock["worker"])
        return stock["boxes"]

    with ModelServer(*[tea] * 8, slowly, coffee) as model, ThreadPoolExecutor(8) as pool:
        with desk(tmp_path, model, hold_seconds=900) as client:
            wait_for(lambda: all(pool.map(boxes, ["tea"] * 4)) and len(workers) == 2)
            statuses = [reply.status_code for reply in pool.map(place, range(8))]
            assert sorted(statuses) == [200] * 3 + [409] * 5
            held, refused = statuses.index(200), statuses.index(409)
            assert place(held).json()["stage"] == "held"
            assert client.post(f"/orders/{held}/payment").json()["stage"] == "paid"
            assert client.post(f"/orders/{refused}/payment").status_code == 409
            pool.submit(place, "cut-off")
            assert asked.wait(90)
        killed.set()

        with desk(tmp_path, model, hold_seconds=0.1) as client:
            wait_for(lambda: boxes("coffee") == 10)
            assert place("cut-off").json()["stage"] == "held"
            wait_for(lambda: client.get("/orders/cut-off").json()["stage"] == "lapsed")
            assert (boxes("tea"), boxes("coffee")) == (1, 10)
            assert client.get(f"/orders/{held}").json()["stage"] == "paid"
    assert len(model.requests) == 10
