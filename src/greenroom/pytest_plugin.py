"""The `recorded` fixture: a test's conversation is recorded on request, and replayed ever after.

pytest loads this in every project that has greenroom installed, so the library is imported only on use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ._recorded import Recorded


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("greenroom").addoption(
        "--greenroom-record",
        choices=("missing", "all"),
        help="record the conversations of the selected tests, with real models and tools",
    )


@pytest.fixture
def recorded(request: pytest.FixtureRequest) -> Recorded:
    """`await recorded(team, *tasks, answers=[...])` gives a `TaskResult`, from this test's recording."""
    from ._recorded import Recorded

    test = request.node.nodeid.partition("::")[2]
    folder = request.path.parent / "recordings" / request.path.stem
    return Recorded(folder, test, request.config.getoption("greenroom_record"))
