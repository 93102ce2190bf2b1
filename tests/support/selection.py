"""Which tests a run takes. CONTRIBUTING.md states these rules."""

import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]

# Other makers' libraries that greenroom plugs into. Together they take over ten seconds to import.
SLOW_LIBRARIES = {"a2a", "anthropic", "av", "chromadb", "fastmcp", "langchain_core", "mcp", "ollama"}
SLOW_LIBRARIES |= {"docx", "markitdown", "openpyxl", "pandas", "pptx", "pydantic_ai"}


def without_trio_repeats(items):
    """The runtime and the stores have code for each event loop. The layers above only use AnyIO."""
    on_trio = set()
    for item in items:
        if "trio" in _words_of_case(item):
            if "postgres" in _words_of_case(item):  # asyncpg needs asyncio
                continue
            runs_every_case = _folder(item).startswith(("runtime", "state")) or "cancel" in item.name
            if _function(item) in on_trio and not runs_every_case:
                continue
            on_trio.add(_function(item))
        yield item


class Quick:
    """The plugin for `--quick`.

    A test does not have to say that it starts Python or imports one of `SLOW_LIBRARIES`. It is skipped when
    it comes to that point, so a new test of either kind cannot slow the quick run.
    """

    def __init__(self):
        self._reason = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        firsts = {}
        for item in filter(_is_quick, items):
            # A case that starts no event loop and writes no file costs next to nothing.
            is_cheap = {"anyio_backend", "tmp_path"}.isdisjoint(item.fixturenames)
            firsts.setdefault(item if is_cheap else (_function(item), "trio" in _words_of_case(item)), item)
        kept = set(firsts.values())
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "meta_path", [self, *sys.meta_path])
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        def start(process, args, *others, **options):
            if os.path.dirname(sys.executable) in str(args):
                self._skip("start a Python process")
            real_start(process, args, *others, **options)

        self._reason, real_start = None, subprocess.Popen.__init__
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "meta_path", [self, *sys.meta_path])
            patch.setattr(subprocess.Popen, "__init__", start)
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        """On its way out, the skip may have been wrapped in a group, or caught."""
        report = yield
        if self._reason and (report.failed or report.when == "call"):
            report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1] + 1, self._reason)
        return report

    def find_spec(self, name, path, target=None):
        if name in SLOW_LIBRARIES:
            self._skip(f"import {name}")

    def _skip(self, what):
        """Raised in another task or thread, a skip might never reach the test, which would wait for ever."""
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name.startswith(("test_", "pytest_fixture_setup", "import_path")):
                self._reason = f"--quick leaves out the tests that {what}"
                pytest.skip(self._reason, allow_module_level=True)
            if frame.f_globals.get("__name__") in ("asyncio.events", "trio._core._run", "threading"):
                return


def _is_quick(item):
    words = _words_of_case(item)
    if words & {"postgres", "nats", *SLOW_LIBRARIES} or any(
        map(item.get_closest_marker, ["slow", "timeout"])
    ):
        return False
    return "trio" not in words or _folder(item) == "runtime"


def _words_of_case(item):
    return set(re.split(r"[][-]", item.name.lower())[1:])


def _function(item):
    return item.nodeid.partition("[")[0]


def _folder(item):
    return item.path.parent.relative_to(TESTS).as_posix()
