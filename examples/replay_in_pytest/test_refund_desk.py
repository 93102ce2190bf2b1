"""A recorded conversation as a regression test. Run `pytest` in this folder: it needs no key or network.

The recording was made against a scripted server. To make it again with a real model:

    pytest --greenroom-record=all
"""

import asyncio

from refund_desk import make_team


def test_refund(recorded):
    result = asyncio.run(recorded(make_team(), "Refund order 7", answers=[True]))
    *_, refund, outcome, reply = result.messages
    assert refund.content[0].name == "refund"
    assert outcome.content[0].content == "Refunded 1250 cents"
    assert reply.source == "clerk"
