"""Drives a surfer one action at a time, and makes the documents and videos that surfers read."""

import json
import os
import shutil
import subprocess
import wave
from collections import deque
from pathlib import Path

import anyio
import pytest

from greenroom.agents.messages import ToolCallExecutionEvent
from greenroom.agents.models import ReplayChatCompletionClient
from greenroom.teams import Conversation, RoundRobinGroupChat
from support.chat import CAPABLE, calls, reply
from support.programs import need


class Script(ReplayChatCompletionClient):
    """Gives `replies` in order. One that is a function is awaited with the prompt, and gives the reply."""

    def __init__(self, *replies, vision=False):
        super().__init__([], CAPABLE | {"vision": vision})
        self.replies, self.prompts, self.tools = deque(replies), [], []

    async def create(self, messages, *, tools=(), **options):
        self.prompts.append(list(messages))
        self.tools = [tool["name"] for tool in tools]
        upcoming = self.replies.popleft()
        upcoming = await upcoming(messages) if callable(upcoming) else upcoming
        return reply(upcoming) if isinstance(upcoming, str) else upcoming


def call(tool, **arguments):
    return calls((tool, arguments))


class Driver:
    """`await driver(tool, **arguments)` has the agent's model make that call, and gives the result."""

    def __init__(self, kind, vision=False, **options):
        self.model = Script(vision=vision)
        self.agent = kind("surfer", self.model, **options)

    async def __call__(self, tool, **arguments):
        result = await self._result(tool, arguments)
        assert not result.is_error, result.content
        return result.content

    async def refused(self, tool, **arguments):
        result = await self._result(tool, arguments)
        assert result.is_error, result.content
        return result.content

    async def carry_on_from(self, other):
        await self.agent.load_state(json.loads(json.dumps(await other.agent.save_state())))

    async def _result(self, tool, arguments):
        self.model.replies.append(call(tool, **arguments))
        self.messages = (await self.agent.run(task="Go on.")).messages
        return next(each for each in self.messages if isinstance(each, ToolCallExecutionEvent)).content[0]


def alone(agent):
    return RoundRobinGroupChat([agent], max_turns=1)


async def cut_off(make_agent, store, *replies, vision=False):
    """Run a turn of the conversation "chat", and break it off when the model has given `replies`."""

    async def unplug(_):
        scope.cancel()
        await anyio.sleep_forever()

    agent = make_agent(Script(*replies, unplug, vision=vision))
    async with Conversation(alone(agent), store, "chat") as chat:
        with anyio.CancelScope() as scope:
            await chat.run(task="Look into it.")
    await agent.close()
    assert scope.cancelled_caught


def children(word):
    """The ids of the live processes that descend from this one and have `word` in their command."""
    import psutil

    found = []
    for child in psutil.Process().children(recursive=True):
        try:
            if word in " ".join(child.cmdline()):
                found.append(child.pid)
        except psutil.Error:
            continue
    return found


def swap_before_open(monkeypatch, path, target):
    """Make `path` a link to `target` at the last moment: as a surfer starts to open what it has checked."""
    real_open = os.open

    def swapping_open(*args, **options):
        if not path.is_symlink():
            path.rename(path.with_name("moved"))
            path.symlink_to(target)
        return real_open(*args, **options)

    monkeypatch.setattr(os, "open", swapping_open)
    monkeypatch.setattr(os, "supports_dir_fd", {*os.supports_dir_fd, swapping_open})


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.02)


def pdf(text):
    stream = f"BT /F1 12 Tf 72 720 Td ({text}) Tj ET"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 4 0 R/Resources<</Font<</F1 5 0 R>>>>>>",
        f"<</Length {len(stream)}>>\nstream\n{stream}\nendstream",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    body, index = "%PDF-1.4\n", "xref\n0 6\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        index += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{each}\nendobj\n"
    return f"{body}{index}trailer\n<</Size 6/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF\n".encode()


COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def make_video(path, speech=None, seconds=6, **options):
    """Red, green and blue, for a third of the time each. Any `speech` starts after two seconds."""
    import av
    import numpy
    import PIL.Image

    with av.open(str(path), "w", options=options) as media:
        picture = media.add_stream("libx264", rate=5, width=64, height=48)
        if speech:
            spoken = Path(path).with_suffix(".speech")
            espeak = need(shutil.which("espeak-ng"), "espeak-ng")
            subprocess.run([espeak, "-v", "en-us", "-s", "140", "-w", spoken, speech], check=True)
            with wave.open(str(spoken)) as file:
                rate, said = file.getframerate(), numpy.frombuffer(file.readframes(-1), "int16")
            spoken.unlink()
            samples = numpy.zeros((1, seconds * rate), "int16")
            samples[0, 2 * rate : 2 * rate + len(said)] = said
            sound = av.AudioFrame.from_ndarray(samples, "s16", "mono")
            sound.sample_rate, sound.pts = rate, 0
            voice = media.add_stream("aac", rate=rate, layout="mono")
            media.mux([*voice.encode(sound), *voice.encode(None)])
        for number in range(5 * seconds):
            colour = [*COLOURS.values()][3 * number // (5 * seconds)]
            media.mux(picture.encode(av.VideoFrame.from_image(PIL.Image.new("RGB", (64, 48), colour))))
        media.mux(picture.encode(None))


def colour_of(picture):
    pixel = picture.convert("RGB").getpixel((picture.width // 2, picture.height // 2))
    return next(name for name, rgb in COLOURS.items() if pixel == pytest.approx(rgb, abs=40))
