"""Three seeded simulations, each checked against a ledger that is kept outside the store.

One takes a team's conversation through faults and a deploy (`world`, `cast`, `ledger`). Another runs a
fleet of workers with durable actors and a host (`fleet`, `firm`, `fleet_audit`). The third gives that fleet
handlers that wait (`office`, `cases`, `office_audit`). All get their store's faults from
`support.faults`, and `plants` has the bugs that they must find.
"""

import os
import signal
import traceback
from contextlib import suppress

from support.faults import Died, Machine

from .fleet import Fleet
from .fleet_audit import FleetAudit
from .ledger import Audit, Ledger
from .office import Office
from .office_audit import OfficeAudit
from .world import World


def _live(machine, world):
    machine.choose_fault, machine.on_commit = world.fault_at_commit, world.on_commit
    machine.run(world.live, outage_timeout=0)


def simulate(seed):
    """The ledger of a conversation whose kills are acted out in this process."""
    ledger = Ledger()
    try:
        with Machine(seed) as machine:
            while not ledger.count("done"):
                with suppress(Died):
                    _live(machine, World(seed, ledger))
    except Exception:
        ledger.add("problem", f"error: {traceback.format_exc()}")
    return ledger


def simulate_with_sigkill(seed, folder):
    """The ledger of a conversation whose every life is a process. Call it with no thread running."""
    path = folder / f"{seed}.ledger"
    while True:
        if not (pid := os.fork()):
            signal.alarm(120)
            try:
                world = World(seed, Ledger(path), real=True)
                with Machine(f"{seed} {world.life}", path=folder / "runs.db") as machine:
                    _live(machine, world)
            except BaseException:
                with suppress(BaseException):
                    Ledger(path).add("problem", f"error: {traceback.format_exc()}")
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code != -signal.SIGKILL:
            assert code == 0, f"seed {seed} ended with {code}"
            return Ledger(path)


def problems(ledger):
    return Audit(ledger).problems


def conversation_problems(seed):
    return problems(simulate(seed))


def fleet_problems(seed, fault=None):
    return FleetAudit(Fleet(seed, fault).run()).problems


def office_problems(seed):
    return OfficeAudit(Office(seed).run()).problems
