"""A MultimodalWebSurfer answers a question about a site, which it cannot leave.

    python examples/web_surfer.py https://example.com "What is this site for?"

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a server instead.
"""

import argparse
import asyncio
import os
from urllib.parse import urlsplit

from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.agents.surfers import AddressPolicy, MultimodalWebSurfer
from greenroom.ui import Console


async def main(url: str, question: str, private: list[str]) -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    policy = AddressPolicy([urlsplit(url).hostname or url], private_networks=private)
    surfer = MultimodalWebSurfer(
        "surfer", client, address_policy=policy, max_tool_iterations=5, reflect_on_tool_use=True
    )
    try:
        await Console(surfer.run_stream(task=f"Visit {url} and answer: {question}"))
    finally:
        await surfer.close()
        await client.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer a question about a site.")
    parser.add_argument("url")
    parser.add_argument("question")
    parser.add_argument("--private", action="append", default=[], help="a private network to allow")
    asyncio.run(main(**vars(parser.parse_args())))
