"""The public names exist, and they are all that one layer uses of another."""

import ast
import importlib
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import greenroom

ROOT = Path(__file__).parents[1]
FOLDERS = {"greenroom": "src/greenroom"} | {
    f"greenroom.{layer}": layer for layer in ("runtime", "state", "agents", "teams")
}
SOURCES = {
    ".".join([package, *file.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(
        ".__init__"
    ): file
    for package, folder in FOLDERS.items()
    for file in sorted((ROOT / folder).rglob("*.py"))
}
# The root holds only subpackages, and a package with no `__all__` only groups files.
PUBLIC = [name for name, file in SOURCES.items() if "._" not in name and "__all__" in file.read_text()]
HEAVY = {"openai", "rich", "click", "asyncpg", "gguf", "huggingface_hub", "numpy", "opentelemetry"}
HEAVY |= {"xllamacpp", "PIL", "fastapi", "mcp", "trio", "uvloop"}


def layer(module):
    return max(
        (package for package in FOLDERS if f"{module}.".startswith(f"{package}.")), key=len, default=""
    )


def trespasses(source, package):
    """What `source`, a file in `package`, imports from another layer that is not public."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imports = [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imports = [(module, alias.name) for alias in node.names]
        else:
            continue
        for module, name in imports:
            if layer(module) in ("", layer(package)) or f"{module}.{name}" in PUBLIC:
                continue
            is_seam = module.endswith("._internal") and package != "examples"
            if module not in PUBLIC and not is_seam:
                yield module
            elif name and name not in importlib.import_module(module).__all__:
                yield f"{module}.{name}"


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_module_has_the_names_that_it_lists(name):
    module = importlib.import_module(name)
    assert len(set(module.__all__)) == len(module.__all__) > 0
    assert [each for each in module.__all__ if each.startswith("_") or not hasattr(module, each)] == []


def test_the_manual_mentions_every_public_name():
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").rglob("*.md"))
    code = " ".join(match[0] for match in re.finditer(r"(?s)(`+).+?\1", manual))
    exported = {name for module in PUBLIC for name in importlib.import_module(module).__all__}
    assert sorted(exported - set(re.findall(r"\w+", code))) == []


def test_layers_and_examples_use_only_public_names():
    files = {
        file: name if file.stem == "__init__" else name.rpartition(".")[0] for name, file in SOURCES.items()
    }
    files |= dict.fromkeys((ROOT / "examples").rglob("*.py"), "examples")
    found = [(file, bad) for file, package in files.items() for bad in trespasses(file.read_bytes(), package)]
    assert found == []


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from greenroom.runtime import AgentId; from ._team import Participant", []),
        ("import greenroom.runtime._ids", ["greenroom.runtime._ids"]),
        ("from ..runtime._ids import AgentId", ["greenroom.runtime._ids"]),
        ("from greenroom.runtime import _ids", ["greenroom.runtime._ids"]),
    ],
)
def test_a_private_import_is_found(source, found):
    assert list(trespasses(source, "greenroom.teams")) == found


def test_importing_the_library_loads_no_sdk_or_extra():
    core = [name for name in PUBLIC if layer(name) != "greenroom"]
    code = (
        "".join(f"from {name} import *; " for name in core) + "import sys, greenroom.ui; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "greenroom.teams" in loaded
    assert HEAVY.intersection(loaded) == set()


def test_what_a_plain_team_does_not_use_loads_when_it_is_named():
    names = "from greenroom.agents import AssistantAgent; from greenroom.teams import RoundRobinGroupChat"
    code = f"import sys; {names}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    unused = ("msgpack", "sqlite3", "greenroom.state.stores", "greenroom.runtime._routed")
    assert "greenroom.agents._assistant" in loaded
    assert [name for name in loaded if name.startswith(unused)] == []


def test_a_name_that_loads_on_use_is_the_one_that_its_package_declares():
    """It is taken from the first module in a list that has the name, and two modules may use one name."""
    root, checked = Path(greenroom.__file__).parent, 0
    for layer in "runtime", "state", "agents", "teams":
        for path in (root / layer).glob("**/_[_i]*.py"):
            if "= load_on_use(" not in (text := path.read_text()):
                continue
            parts = path.relative_to(root.parent).with_suffix("").parts
            package = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            for line in ast.walk(ast.parse(text)):
                if isinstance(line, ast.ImportFrom) and line.level:
                    home = importlib.import_module("." * line.level + line.module, package.__package__)
                    for name in {each.name for each in line.names} & set(package.__all__):
                        assert getattr(package, name) is getattr(home, name), f"{path}: {name}"
                        checked += 1
    assert checked > 300
