"""The claim example, with a scripted model and short sleeps. Its archive is closed until `open` exists."""

from pathlib import Path

from greenroom import sleep
from greenroom.testing import scripted
from support.examples import load_example

claims = load_example("claims.py")


class ClosedError(Exception):
    pass


async def post(request, key):
    if request.startswith("file") and not Path("open").exists():
        raise ClosedError("the archive is closed")
    with Path("ledger").open("a") as ledger:
        print(request, file=ledger)


async def register(runtime):
    claims.post, claims.sleep = post, lambda duration: sleep(duration / 10**6)
    await claims.register(runtime, scripted(*["COVERED"] * 20))
