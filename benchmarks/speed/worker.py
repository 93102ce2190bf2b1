"""`worker.py MODULE.FUNCTION [NUMBER...]` runs a workload for each line it reads, and prints its figures."""

import asyncio
import importlib
import json
import sys

if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    workload = getattr(importlib.import_module(module), function)
    for _ in sys.stdin:
        print(json.dumps(asyncio.run(workload(*map(int, sys.argv[2:])))), flush=True)
