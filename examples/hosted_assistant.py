"""An assistant on OpenAI's servers answers from an uploaded file, and then deletes all that it made there.

Set MODEL and OPENAI_API_KEY.
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from openai import AsyncOpenAI

from greenroom.agents import OpenAIAssistantAgent
from greenroom.runtime import CancellationToken
from greenroom.ui import Console

HANDBOOK = "The bakery opens at 7, from Tuesday to Sunday."


async def main(model: str) -> None:
    token = CancellationToken()
    async with AsyncOpenAI() as client:
        clerk = OpenAIAssistantAgent(
            "clerk", "Knows the handbook.", client, model, "Answer from the files.", tools=["file_search"]
        )
        try:
            with tempfile.TemporaryDirectory() as folder:
                handbook = Path(folder, "handbook.txt")
                handbook.write_text(HANDBOOK)
                await clerk.on_upload_for_file_search(handbook, token)
            await Console(clerk.run_stream(task="On which day is the bakery closed?"))
        finally:
            await clerk.delete_uploaded_files(token)
            await clerk.delete_vector_store(token)
            await clerk.delete_assistant(token)


if __name__ == "__main__":
    if not (os.environ.get("MODEL") and os.environ.get("OPENAI_API_KEY")):
        sys.exit("Set MODEL and OPENAI_API_KEY: this example needs OpenAI's hosted tools.")
    asyncio.run(main(os.environ["MODEL"]))
