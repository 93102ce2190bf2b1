"""Examples as modules, for tests that use their classes."""

import importlib.util
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def load_example(file, folder=EXAMPLES):
    name = f"example_{Path(file).stem}"
    spec = importlib.util.spec_from_file_location(name, Path(folder, file))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
