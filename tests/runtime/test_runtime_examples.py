import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastapi.testclient import TestClient

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name):
    done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_pubsub():
    assert sorted(run("pubsub.py")) == ["north orders more tea", "north took 6", "south took 4"]


def test_supervision():
    assert run("supervision.py") == [
        "'1 2': the total is 3",
        "'100 oops': ValueError",
        "'4': the total is 7",
        "'bad': ValueError",
        "'worse': ValueError",
        "'5': ActorStoppedError",
        "2 restarts, 4 dead letters",
    ]


def test_tenants_cannot_overspend_or_touch_each_other():
    app = runpy.run_path(str(EXAMPLES / "fastapi_tenants.py"))["app"]
    with TestClient(app) as client, ThreadPoolExecutor(8) as pool:

        def spend(tenant):
            return client.post(f"/tenants/{tenant}/spend", json={"credits": 30})

        assert sorted(reply.status_code for reply in pool.map(spend, ["acme"] * 8)) == [200] * 3 + [402] * 5
        assert spend("other").json() == {"credits": 70}
        assert client.get("/stats").json() == {"tenants": 2, "queued": 0, "handled": 9}
