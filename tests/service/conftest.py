import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from greenroom.service import Limits, create_app
from support.programs import need
from support.served import PATIENCE, TEAMS, hosting


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GREENROOM_TOKEN", raising=False)


@pytest.fixture
def client():
    with hosting(create_app(TEAMS, store="runs.db", limits=Limits(shutdown_seconds=0.1))) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    """Chromium's headless shell has the same engine, and opens a page for a fifth of the CPU time."""
    program = need(shutil.which("chromium-headless-shell") or shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=PATIENCE * 1000)
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a breach of the security policy or a request to another origin."""
    with browser.new_context(locale="en-GB") as context:
        problems, urls = [], []
        context.set_default_timeout(PATIENCE * 1000)
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("console", lambda line: _is_problem(line) and problems.append(line.text))
        context.on("request", lambda request: urls.append(request.url.partition("#")[0]))
        yield context.new_page()
    assert problems == []
    assert [url for url in urls if not url.startswith(urls[0]) or "sesame" in url] == []


def _is_problem(line):
    return line.type in ("error", "log") and "Failed to load resource" not in line.text
