"""Writes the API reference, from the docstrings, to the folder that the argument names."""

import sys
import warnings
from importlib import import_module
from pathlib import Path
from typing import TypeVar

import pdoc

PACKAGES = """
    runtime runtime.cluster state teams teams.conditions service ui agents agents.context agents.executors
    agents.memory agents.messages agents.models agents.surfers agents.tools agents.tools.mcp
"""


def main(folder):
    modules = [import_module(f"greenroom.{name}") for name in PACKAGES.split()]
    for module in modules:
        # pdoc reads a module's own dictionary, which lacks the names that load on first use.
        vars(module).update({name: getattr(module, name) for name in module.__all__})
    warnings.filterwarnings("ignore", module="pdoc")  # of annotations that only a type checker imports
    pdoc.render.configure(docformat="google", show_source=False)
    pdoc.pdoc(*(module.__name__ for module in modules), output_directory=folder)
    for module in modules:
        page = folder.joinpath(*module.__name__.split(".")).with_suffix(".html").read_text()
        names = [name for name in module.__all__ if not isinstance(vars(module)[name], TypeVar)]
        if missing := [name for name in names if f'id="{name}"' not in page]:
            sys.exit(f"The reference of {module.__name__} lacks {', '.join(missing)}")
    print(f"The reference is at {folder / 'index.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
