"""A VideoSurfer answers a question about a video, with Whisper on this machine.

    python examples/video_surfer.py talk.mp4 "What is said?"

It runs on a small local model. Set MODEL and the OPENAI_* variables to use a server instead.
"""

import argparse
import asyncio
import os
from pathlib import Path

from greenroom.agents.models import LocalChatCompletionClient, OpenAIChatCompletionClient
from greenroom.agents.surfers import VideoSurfer
from greenroom.ui import Console


async def main(video: Path, question: str) -> None:
    model = os.environ.get("MODEL")
    client = OpenAIChatCompletionClient(model=model) if model else LocalChatCompletionClient()
    viewer = VideoSurfer(
        "viewer", client, base_path=video.parent, max_tool_iterations=5, reflect_on_tool_use=True
    )
    await Console(viewer.run_stream(task=f"The video is {video.name}. {question}"))
    await client.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer a question about a video.")
    parser.add_argument("video", type=Path)
    parser.add_argument("question")
    asyncio.run(main(**vars(parser.parse_args())))
