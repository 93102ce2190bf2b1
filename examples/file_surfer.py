"""A FileSurfer answers a question about a document.

    python examples/file_surfer.py LICENSE "Which licence is this?"

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a server instead.
"""

import argparse
import asyncio
import os
from pathlib import Path

from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.agents.surfers import FileSurfer
from greenroom.ui import Console


async def main(file: Path, question: str) -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    reader = FileSurfer(
        "reader", client, base_path=file.parent, max_tool_iterations=5, reflect_on_tool_use=True
    )
    await Console(reader.run_stream(task=f"Open the file {file.name}. {question}"))
    await client.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer a question about a document.")
    parser.add_argument("file", type=Path)
    parser.add_argument("question")
    asyncio.run(main(**vars(parser.parse_args())))
