import io
import json
import re
import shutil
import threading
import wave

import anyio
import openai
import PIL.Image
import pytest

from greenroom.agents.models import Image
from greenroom.agents.surfers import (
    LocalTranscriber,
    OpenAITranscriber,
    Segment,
    VideoSurfer,
    get_screenshot_at,
    get_video_length,
    save_screenshot,
    transcribe_audio_with_timestamps,
)
from greenroom.agents.tools import FunctionTool
from greenroom.runtime import CancellationToken
from greenroom.state import open_store
from greenroom.teams import Conversation, replay
from support.site import Site
from support.surfing import (
    Driver,
    Script,
    alone,
    call,
    colour_of,
    cut_off,
    make_video,
    swap_before_open,
    until,
)


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "talk.mp4"
    make_video(path, "Welcome to the presentation about our new computer.")
    return path


@pytest.fixture
def base(talk, tmp_path):
    return shutil.copytree(talk.parent, tmp_path / "base")


def colours(prompt):
    return [colour_of(part.image) for each in prompt for part in each.content if isinstance(part, Image)]


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {}), ("a.ts", {}), ("a.mkv", {"live": "1"})])
def test_length_and_frames_in_each_container(tmp_path, name, options):
    make_video(path := str(tmp_path / name), **options)
    assert get_video_length(path) == "The video is 6.00 seconds long."
    frames = get_screenshot_at(path, [0, 1.99, 2, 3.9, 6])[1::2]
    assert [colour_of(frame.image) for frame in frames] == ["red", "red", "green", "green", "blue"]


async def test_a_model_that_sees_gets_frames_and_describes_them(base):
    model = Script(
        call("get_screenshot_at", video_path="talk.mp4", timestamps=[1, 5]),
        call("transcribe_video_screenshot", video_path="talk.mp4", timestamp=3),
        "All green.",
        vision=True,
    )
    result = await VideoSurfer("surfer", model, base_path=base, max_tool_iterations=2).run(task="Look.")
    assert [colours(prompt) for prompt in model.prompts] == [[], ["red", "blue"], ["green"]]
    assert result.messages[-1].content == "All green."


@pytest.mark.timeout(600)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_whisper_hears_the_words_and_when(base):
    do = Driver(VideoSurfer, base_path=base)
    assert await do("extract_audio", video_path="talk.mp4", audio_output_path="a.mp3") == "Saved 'a.mp3'."
    for name in ("talk.mp4", "a.mp3"):
        transcript = await do("transcribe_audio_with_timestamps", audio_path=name)
        start, end, text = re.fullmatch(r"\[(.+) s - (.+) s\] (.+)", transcript).groups()
        assert 1 < float(start) < 3 < float(end) <= 6.5
        assert {"welcome", "presentation", "computer"} <= set(re.findall(r"\w+", text.lower()))
    write_silence(base / "quiet.wav", 3)
    assert await do("transcribe_audio_with_timestamps", audio_path="quiet.wav") == "Nothing is said."
    assert "get_screenshot_at" not in do.model.tools


def write_silence(path, seconds):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(bytes(32_000 * seconds))


def test_long_sound_is_transcribed_in_pieces_that_are_cut_at_a_pause(tmp_path):
    def measure(sound):
        with wave.open(io.BytesIO(sound)) as file:
            return [Segment(0, file.getnframes() / 16_000, "words")]

    loud, quiet = b"\0\x10" * 16_000, b"\0\0" * 16_000
    with wave.open(str(tmp_path / "long.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(loud * 595 + quiet + loud * 104)
    transcript = transcribe_audio_with_timestamps(str(tmp_path / "long.wav"), measure)
    assert re.fullmatch(r"\[0.0 s - (595\.\d) s\] words\n\[\1 s - 700.0 s\] words", transcript)


def test_the_hosted_transcriber_asks_for_times(talk):
    def transcription(request):
        uploads.append(request.rfile.read(int(request.headers["Content-Length"])))
        body = {"text": "Hi.", "segments": [{"start": 2.0, "end": 3.5, "text": " Hi."}]}
        request.answer(200, {"Content-Type": "application/json"}, json.dumps(body).encode())

    uploads = []
    with Site("127.0.0.1") as site, openai.OpenAI(base_url=site.url, api_key="key") as client:
        site.pages["/audio/transcriptions"] = transcription
        transcriber = OpenAITranscriber(client=client, language="fi")
        assert transcribe_audio_with_timestamps(str(talk), transcriber) == "[2.0 s - 3.5 s] Hi."
    assert all(part in uploads[0] for part in (b"\nwhisper-1\r", b"\nverbose_json\r", b"\nfi\r", b"\nRIFF"))


async def test_paths_stay_in_the_base_and_nothing_is_overwritten(base, talk):
    (base / "link.mp4").symlink_to(talk)
    do = Driver(VideoSurfer, base_path=base)
    for driver in (do, Driver(VideoSurfer, base_path=base, tools=[get_video_length])):
        for path in (str(talk), "link.mp4"):
            assert "outside the folder" in await driver.refused("get_video_length", video_path=path)
    frame = {"video_path": "talk.mp4", "timestamp": 3}
    assert "outside the folder" in await do.refused("save_screenshot", **frame, output_path="../a.png")
    assert "must end in" in await do.refused("save_screenshot", **frame, output_path="a.py")
    await do("save_screenshot", **frame, output_path="a.png")
    assert "exists" in await do.refused("save_screenshot", **frame | {"timestamp": 0}, output_path="a.png")
    with PIL.Image.open(base / "a.png") as saved:
        assert colour_of(saved) == "green"


async def test_as_any_agents_tools_they_stay_in_the_working_directory(base, talk, monkeypatch):
    monkeypatch.chdir(base)
    length, save = FunctionTool(get_video_length, ""), FunctionTool(save_screenshot, "")
    assert await length.run_json({"video_path": "talk.mp4"}, CancellationToken()) == get_video_length(
        str(talk)
    )
    frame = {"video_path": "talk.mp4", "timestamp": 3, "output_path": "../a.png"}
    for tool, arguments in (length, {"video_path": str(talk)}), (save, frame):
        with pytest.raises(ValueError, match="outside the folder"):
            await tool.run_json(arguments, CancellationToken())


async def test_a_playlist_leads_nowhere(base, tmp_path):
    make_video(tmp_path / "outside.ts")
    (base / "link.ts").symlink_to(tmp_path / "outside.ts")
    (base / "list.ffconcat").write_text("ffconcat version 1.0\nfile link.ts\n")
    do = Driver(VideoSurfer, base_path=base)
    with Site("127.0.0.1") as site:
        for name, target in {"web.m3u8": f"{site.url}/a.ts", "file.m3u8": tmp_path / "outside.ts"}.items():
            (base / name).write_text(
                f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{target}\n#EXT-X-ENDLIST\n"
            )
        for name in ("web.m3u8", "file.m3u8", "list.ffconcat"):
            assert "Cannot read" in await do.refused("get_video_length", video_path=name)
    assert site.connections == 0


async def test_bad_requests_are_explained(base):
    (base / "cut.mp4").write_bytes((base / "talk.mp4").read_bytes()[:500])
    make_video(base / "mute.mp4")
    do = Driver(VideoSurfer, vision=True, base_path=base, transcriber=LocalTranscriber(base))
    assert "Cannot read 'cut.mp4'" in await do.refused("get_video_length", video_path="cut.mp4")
    assert "no file 'gone.mp4'" in await do.refused("get_video_length", video_path="gone.mp4")
    assert "6.00 s long" in await do.refused("get_screenshot_at", video_path="talk.mp4", timestamps=[7])
    assert "1 to 16" in await do.refused("get_screenshot_at", video_path="talk.mp4", timestamps=[1] * 17)
    assert "no sound" in await do.refused("transcribe_audio_with_timestamps", audio_path="mute.mp4")
    assert "as a Whisper model" in await do.refused("transcribe_audio_with_timestamps", audio_path="talk.mp4")


async def test_cancelling_stops_the_transcriber(base):
    started, stopped = threading.Event(), threading.Event()

    def endless(sound):
        try:
            while not stopped.wait(0.01):
                started.set()
                yield Segment(0, 1, "la")
        finally:
            stopped.set()

    do = Driver(VideoSurfer, base_path=base, transcriber=endless)
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: do("transcribe_audio_with_timestamps", audio_path="talk.mp4"))
        await until(started.is_set)
        group.cancel_scope.cancel()
    await until(stopped.is_set)


async def test_a_cut_off_turn_resumes_and_replays_without_the_video(base, tmp_path):
    def surfer(model):
        return VideoSurfer("surfer", model, base_path=base, max_tool_iterations=2)

    async with open_store(tmp_path / "runs.db") as store:
        await cut_off(
            surfer, store, call("get_screenshot_at", video_path="talk.mp4", timestamps=[5]), vision=True
        )
        (base / "talk.mp4").unlink()
        model = Script("It ends in blue.", vision=True)
        async with Conversation(alone(surfer(model)), store, "chat") as chat:
            await chat.run()
        assert colours(model.prompts[0]) == ["blue"]
        result = await replay(alone(surfer(Script(vision=True))), store, "chat")
    assert result.messages[-1].content == "It ends in blue."


@pytest.mark.parametrize("swapped", ["talk.mp4", "out"])
async def test_a_link_swapped_in_after_the_check_leads_nowhere(base, tmp_path, monkeypatch, swapped):
    (base / "out").mkdir()
    outside = shutil.copytree(base, tmp_path / "outside")
    swap_before_open(monkeypatch, base / swapped, outside / swapped)
    do = Driver(VideoSurfer, base_path=base)
    await do.refused("save_screenshot", video_path="talk.mp4", timestamp=1, output_path="out/a.png")
    assert (base / swapped).is_symlink()
    assert not list(tmp_path.rglob("a.png"))
