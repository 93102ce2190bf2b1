"""What `greenroom migrate` makes of programs and notebooks."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from greenroom.cli import main
from greenroom.migrate import migrate_file

MANUAL = Path(__file__).parents[2] / "docs/background/autogen.md"
OLD = "from autogen_agentchat.agents import AssistantAgent\n"
NEW = "from greenroom.agents import AssistantAgent\n"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsysbinary):
    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main(["migrate", *args])
        out, err = capsysbinary.readouterr()
        return stop.value.code, out.decode("latin-1"), err.decode()

    return run


def migrated(data, name="app.py"):
    """The new content and the findings, once a second pass has been seen to change nothing."""
    path = Path(name)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    migration = migrate_file(path)
    migration.write()
    assert migrate_file(path).after == migration.after == path.read_bytes()
    return migration.after if isinstance(data, bytes) else migration.after.decode(), migration.findings


REWRITES = {
    "layout and aliases": (
        "from  autogen_core.models  import ( UserMessage as U ,  # mine\n  SystemMessage )  # why\n",
        "from  greenroom.agents.models  import ( UserMessage as U ,  # mine\n  SystemMessage )  # why\n",
    ),
    "two homes": (
        "from autogen_core import AgentId, Image as I, TopicId  # noqa: F401\n",
        "from greenroom.runtime import AgentId, TopicId  # noqa: F401\n"
        "from greenroom.agents.models import Image as I  # noqa: F401\n",
    ),
    "comments follow their names": (
        "def f():\n\tfrom autogen_core import (\n\t\tAgentId,  # who\n\t\t# pictures\n\t\tImage\n\t)\n",
        "def f():\n\tfrom greenroom.runtime import (\n\t\tAgentId,  # who\n\t)\n"
        "\tfrom greenroom.agents.models import (\n\t\t# pictures\n\t\tImage,\n\t)\n",
    ),
    "one line": (
        "if 1: é = 1; from autogen_core import AgentId, Image; é",
        "if 1: é = 1; from greenroom.runtime import AgentId; from greenroom.agents.models import Image; é",
    ),
    "try": (
        "try:\n    import autogen_core\nexcept ImportError:\n    pass\n",
        "try:\n    import greenroom.runtime\nexcept ImportError:\n    pass\n",
    ),
    "a dotted import": (
        "import os, autogen_core.models\nx = autogen_core.models.UserMessage, f'{autogen_core.AgentId}'\n",
        "import os\nimport greenroom.agents.models\nimport greenroom.runtime\n"
        "x = greenroom.agents.models.UserMessage, f'{greenroom.runtime.AgentId}'\n",
    ),
    "an aliased module with two homes": (
        "import autogen_core as ac\nac.AgentId, ac.Image, ac.models.UserMessage\n",
        "import greenroom.runtime as ac\nimport greenroom.agents.models\n"
        "ac.AgentId, greenroom.agents.models.Image, greenroom.agents.models.UserMessage\n",
    ),
    "modules from a package": (
        "from autogen_agentchat import messages, base\nmessages.TextMessage, base.TerminationCondition\n"
        "def f(messages):\n    messages.append(1)\n",
        "from greenroom.agents import messages\nfrom greenroom.teams import conditions as base\n"
        "messages.TextMessage, base.TerminationCondition\ndef f(messages):\n    messages.append(1)\n",
    ),
    "a package of packages": (
        "from autogen_ext import (\n    models,  # clients\n)\nmodels.replay.ReplayChatCompletionClient\n",
        "# clients\nimport greenroom.agents.models\ngreenroom.agents.models.ReplayChatCompletionClient\n",
    ),
    "an annotation in quotes": (
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import autogen_core\n"
        "def f(x: 'list[autogen_core.AgentId]'): ...\n",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import greenroom.runtime\n"
        "def f(x: 'list[greenroom.runtime.AgentId]'): ...\n",
    ),
    "a star": (
        "from autogen_agentchat.base import *\nTerminationCondition\n",
        "from greenroom.agents import *\nfrom greenroom.teams.conditions import *\nTerminationCondition\n",
    ),
    "a private module": (
        "from autogen_core.models._types import UserMessage\n",
        "from greenroom.agents.models import UserMessage\n",
    ),
}


@pytest.mark.parametrize(("before", "after"), REWRITES.values(), ids=REWRITES)
def test_imports_are_rewritten_and_run(before, after):
    assert migrated(before) == (after, [])
    exec(after, {})


@pytest.mark.parametrize(
    ("module", "name"),
    re.findall(r"^\| `(autogen_[\w.]+)` \|.*?\| `(\w+)`", MANUAL.read_text("utf-8"), re.M),
)
def test_each_example_in_the_manual_has_a_home(module, name):
    after, _ = migrated(f"from {module} import {name}\n")
    assert after.startswith("from greenroom.")
    exec(after, {})


def test_what_only_looks_like_an_import_stays():
    text = f'"""\n{OLD}"""\n# {OLD}from .autogen_core import AgentId\nimport autogen_corer, autogenerate\n'
    assert migrated(text) == (text, [])


@pytest.mark.parametrize(
    "text",
    [
        "from autogen import AssistantAgent\n",
        "from autogen_ext.experimental.task_centric_memory import Memory\n",
        "from autogen_ext.models.azure import *\n",
        "import autogen_ext.runtimes.grpc\n",
        "import autogen_core; print(autogen_core.__version__)\n",
        "import autogen_core.models as m, autogen_core.tools as m\n",
    ],
)
def test_a_name_with_no_counterpart_stays_even_if_greenroom_has_a_namesake(text):
    after, [finding] = migrated(text)
    assert (after, finding.line, finding.blocking) == (text, 1, True)


def test_findings_are_placed_in_the_rewritten_file():
    after, findings = migrated(
        "from autogen_core import AgentId, PROTOBUF_DATA_CONTENT_TYPE, Image\n"
        "import autogen_agentchat.conditions as c\n"
        "c.ExternalTermination, c.Unheard\n"
        "patch('autogen_core.AgentId')\n"
        "team.pause()\n"
    )
    assert [(after.splitlines()[each.line - 1], each.blocking) for each in findings] == [
        ("from autogen_core import PROTOBUF_DATA_CONTENT_TYPE", True),
        ("greenroom.teams.conditions.ExternalTermination, c.Unheard", False),
        ("greenroom.teams.conditions.ExternalTermination, c.Unheard", True),
        ("patch('autogen_core.AgentId')", False),
        ("team.pause()", False),
    ]
    assert "import autogen_agentchat.conditions as c\nimport greenroom.teams.conditions\n" in after


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("from mine import Task\nfrom autogen_agentchat.agents import *\n", "replaces your Task"),
        ("from autogen_core import *\nPROTOBUF_DATA_CONTENT_TYPE\n", "PROTOBUF_DATA_CONTENT_TYPE has no"),
        ("from autogen_agentchat import messages\nvars(messages)\n", "is now greenroom.agents.messages"),
        (
            "import autogen_core\ndef f():\n    autogen_core.AgentId\n    import autogen_agentchat.ui\n",
            "move this import",
        ),
    ],
)
def test_a_rewrite_that_may_change_a_name_says_so(text, said):
    _, [finding] = migrated(text)
    assert said in finding.message


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("head", "encoding"), [("", "utf-8-sig"), ("# coding: cp1252\n", "cp1252")])
def test_encodings_and_line_endings_are_kept(head, encoding, newline):
    before, after = (
        f"{head}\n\f\nx = 'é€'\n{text}try: pass\nexcept OSError : pass\n".replace("\n", newline).encode(
            encoding
        )
        for text in REWRITES["two homes"]
    )
    assert migrated(before) == (after, [])


def notebook(*sources, split=True, **layout):
    cells = [{"cell_type": "markdown", "source": [OLD]}] + [
        {
            "cell_type": "code",
            "outputs": [{"source": OLD}],
            "source": code.splitlines(True) if split else code,
        }
        for code in sources
    ]
    return json.dumps({"metadata": {"cells": 1.0}, "cells": cells, "nbformat": 4}, **layout)


@pytest.mark.parametrize(
    "layout",
    [{"indent": 1, "ensure_ascii": False}, {"indent": "\t"}, {"separators": (",", ":")}, {"split": False}],
)
def test_a_notebook_keeps_its_layout_and_its_magics(layout):
    def cells(imports, name):
        return (
            '%pip install -U \\\n  "autogen-agentchat"',
            f"%%time\n{imports}",
            f"files = !ls é\nif files:\n    !echo it's\nx = (7\n% 2)\nlen?\nawait {name}",
            "%%bash\npython -c 'import autogen_core' now",
            "",
        )

    before = cells("import autogen_core", "autogen_core.AgentId(autogen_core.Image)")
    after = cells(
        "import greenroom.runtime\nimport greenroom.agents.models",
        "greenroom.runtime.AgentId(greenroom.agents.models.Image)",
    )
    text, findings = migrated(notebook(*before, **layout), "a.ipynb")
    assert text == notebook(*after, **layout)
    assert [(each.cell, each.line) for each in findings] == [(2, 2), (5, 2)]


def test_a_folder_is_migrated_but_not_its_environments_or_what_its_links_lead_to(command):
    theirs = ["app/env/lib/a.py", "app/.ipynb_checkpoints/a.py", "app/notes.txt", "outside/a.py"]
    for name in ["app/pkg/a.py", "app/env/pyvenv.cfg", *theirs]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(OLD)
    Path("app/pkg/a.py").chmod(0o751)
    Path("app/link.py").symlink_to("../outside/a.py")
    Path("app/loop").symlink_to(".")

    assert command("app", "app/pkg/a.py")[:2] == (0, "app/pkg/a.py: rewritten\n")
    assert Path("app/pkg/a.py").read_text() == NEW
    assert Path("app/pkg/a.py").stat().st_mode & 0o777 == 0o751
    assert [Path(name).read_text() for name in theirs] == [OLD] * 4

    assert command("app/link.py")[0] == 0
    assert Path("app/link.py").is_symlink()
    assert Path("outside/a.py").read_text() == NEW


def test_check_and_diff_write_nothing_and_the_diff_is_a_patch(command):
    before = f"# coding: latin-1\r\n# é\r\n{OLD.strip()}".encode("latin-1")
    Path("a.py").write_bytes(before)
    assert command("--check", "a.py")[:2] == (1, "a.py: would be rewritten\n")
    code, patch, _ = command("--diff", "a.py")
    assert (code, Path("a.py").read_bytes()) == (1, before)
    subprocess.run(["git", "apply", "-p0"], input=patch.encode("latin-1"), check=True)
    assert Path("a.py").read_bytes() == before.replace(b"autogen_agentchat", b"greenroom")
    assert command("--check", "a.py")[:2] == (0, "")


def test_what_is_left_to_do_is_listed_and_fails_the_command(command):
    Path("a.py").write_text("\nfrom autogen_ext.models.azure import Client\n")
    code, out, _ = command("a.py")
    assert code == 1
    assert out.startswith("a.py:2: to do: autogen_ext.models.azure.Client has no counterpart: use OpenAI")


BAD = {
    "syntax.py": (f"{OLD}print 'x'\n".encode(), "line 2: Missing parentheses"),
    "bytes.py": (f"{OLD}\n# é\n".encode("latin-1"), "line 3: this is not utf-8"),
    "wide.py": (OLD.encode("utf-16"), "encoding"),
    "deep.py": (f"{OLD}x = {'(' * 20_000}{')' * 20_000}\n".encode(), "nested"),
    "long.py": (f"{OLD}x = {'-' * 100_000}1\n".encode(), "nested"),
    "big.py": (OLD.encode() * 20_000, "limit"),
    "cut.ipynb": (notebook(OLD)[:-9].encode(), "not valid JSON"),
    "kind.ipynb": (notebook(OLD).replace('"code"', '"Code"').encode(), "cell 2: its cell_type"),
    "old.ipynb": (json.dumps({"worksheets": [OLD]}).encode(), "format 4"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_and_left_and_the_rest_are_done(command, name):
    data, cause = BAD[name]
    Path(name).write_bytes(data)
    Path("z.py").write_text(OLD)
    code, _, err = command(".")
    assert code == 2
    assert re.search(f"{name} is left as it was: .*{cause}", err)
    assert (Path(name).read_bytes(), Path("z.py").read_text()) == (data, NEW)


def test_a_write_that_fails_halfway_leaves_the_file_whole():
    text = OLD + "# padding\n" * 200
    Path("a.py").write_text(text)
    limited = "import resource as r, greenroom.cli as c; r.setrlimit(r.RLIMIT_FSIZE, (999, 999)); c.main()"
    done = subprocess.run(
        [sys.executable, "-B", "-c", limited, "migrate", "."], capture_output=True, text=True
    )
    assert (done.returncode, os.listdir(), Path("a.py").read_text()) == (2, ["a.py"], text)
    assert "File too large" in done.stderr


def test_an_edit_made_meanwhile_is_not_overwritten():
    Path("a.py").write_text(OLD)
    migration = migrate_file(Path("a.py"))
    Path("a.py").write_text("edited = True\n")
    with pytest.raises(ValueError, match="changed"):
        migration.write()
    assert Path("a.py").read_text() == "edited = True\n"
