"""A recorded conversation as a regression test. Run `pytest` in this folder: it needs no key or network.

`refund.journal` was recorded against a scripted server. To record it again with a real model:

    greenroom run refund_desk:make_team "Refund order 7" --id refund
    greenroom export refund refund.journal --force
"""

import asyncio
from pathlib import Path

import pytest
from refund_desk import POLICY, make_team, refunds

from greenroom.state import DivergenceError
from greenroom.teams import replay

RECORD = Path(__file__).with_name("refund.journal")


def test_the_team_does_as_recorded_and_pays_nobody():
    result = asyncio.run(replay(make_team(), RECORD))
    assert [message.source for message in result.messages] == ["user", *["clerk"] * 5]
    assert refunds == []


def test_one_changed_word_in_the_prompt_is_caught():
    changed = make_team(POLICY.replace("full", "part"))
    with pytest.raises(DivergenceError, match="refund it in part"):
        asyncio.run(replay(changed, RECORD))
