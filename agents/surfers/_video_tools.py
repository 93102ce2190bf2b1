"""Functions on video and sound files, for use as tools. They need the `video` extra, and never overwrite.

Your own code may give them any path. As tools they take a model's paths, which the validator on each
annotation keeps within the working directory.
"""

from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from greenroom.runtime import CancellationToken, call_function

from ..models import ChatCompletionClient, Image, UserMessage
from ._folder import Folder, opener
from ._transcribers import LocalTranscriber, Transcriber


def _in_working_directory(path: str) -> str:
    try:
        return Folder(None, include_hidden=True).locate(path)
    except PermissionError as error:
        raise ValueError(str(error)) from None


_LOCAL = AfterValidator(_in_working_directory)
VideoPath = Annotated[str, "The path of the video", _LOCAL]
Seconds = Annotated[float, "Seconds from the start"]

_MOST_FRAMES = 16
_LONGEST_SIDE = 1280
_DESCRIBE = "Describe this frame of a video, and quote any text in it."


def get_video_length(video_path: VideoPath) -> str:
    """Tell how long a video is."""
    from . import _media

    return f"The video is {_media.length(video_path):.2f} seconds long."


def get_screenshot_at(
    video_path: VideoPath,
    timestamps: Annotated[list[float], "Times, in seconds from the start"],
    cancellation_token: CancellationToken | None = None,
) -> list[str | Image]:
    """Look at the frames of a video at the given times."""
    from . import _media

    if not 1 <= len(timestamps) <= _MOST_FRAMES:
        raise ValueError(f"Give from 1 to {_MOST_FRAMES} times, not {len(timestamps)}.")
    shown: list[str | Image] = []
    for seconds in timestamps:
        picture = _media.frame_at(video_path, seconds, cancellation_token or CancellationToken())
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        shown += [f"The frame at {seconds:g} s:", Image(_media.encoded_picture(picture, ".jpg"))]
    return shown


async def transcribe_video_screenshot(
    video_path: VideoPath,
    timestamp: Seconds,
    model_client: ChatCompletionClient,
    cancellation_token: CancellationToken | None = None,
) -> str:
    """Describe in words the frame of a video at one time."""
    if not model_client.model_info["vision"]:
        raise ValueError("Only a model that sees can describe a frame.")
    _, frame = await call_function(partial(get_screenshot_at, video_path, [timestamp], cancellation_token))
    request = UserMessage(content=[_DESCRIBE, frame], source="user")
    return str((await model_client.create([request], cancellation_token=cancellation_token)).content)


def save_screenshot(
    video_path: VideoPath,
    timestamp: Seconds,
    output_path: Annotated[str, "A new .png or .jpg file", _LOCAL],
    cancellation_token: CancellationToken | None = None,
) -> str:
    """Save the frame of a video at one time as a picture."""
    from . import _media

    picture = _media.frame_at(video_path, timestamp, cancellation_token or CancellationToken())
    return _save(output_path, _media.encoded_picture(picture, Path(output_path).suffix.lower()))


def extract_audio(
    video_path: VideoPath,
    audio_output_path: Annotated[str, "A new .wav, .mp3 or .flac file", _LOCAL],
    cancellation_token: CancellationToken | None = None,
) -> str:
    """Save the sound of a video as a file of its own."""
    from . import _media

    suffix = Path(audio_output_path).suffix.lower()
    sound = _media.encoded_sound(video_path, suffix, cancellation_token or CancellationToken())
    return _save(audio_output_path, sound)


def transcribe_audio_with_timestamps(
    audio_path: Annotated[str, "The path of a video or a sound file", _LOCAL],
    transcriber: Transcriber | None = None,
    cancellation_token: CancellationToken | None = None,
) -> str:
    """Write down what is said in a video or a sound file, with the times."""
    from . import _media

    transcribe, token = transcriber or LocalTranscriber(), cancellation_token or CancellationToken()
    lines = []
    for offset, sound in _media.sound_pieces(audio_path, token):
        for start, end, text in transcribe(sound):
            _media.check(token)
            lines.append(f"[{offset + start:.1f} s - {offset + end:.1f} s] {text.strip()}")
    return "\n".join(lines) or "Nothing is said."


def _save(path: str, data: bytes) -> str:
    name = Path(path).name
    try:
        with open(path, "xb", opener=opener) as file:
            file.write(data)
    except OSError as error:
        raise OSError(f"Cannot write {name!r}: {error.strerror}.") from error
    return f"Saved {name!r}."
