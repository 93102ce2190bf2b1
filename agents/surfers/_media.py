"""Frames and sound from a media file, by PyAV. Everything here blocks."""

import io
import os
import wave
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.runtime import CancellationToken, needs_extra

from ._folder import opener

with needs_extra("video"):
    import av
    import PIL.Image
    from av.container import InputContainer

RATE = 16_000
PIECE_SECONDS = 600  # 19 MB, which is under the upload limit of OpenAI's endpoint

_CODECS = {".wav": "pcm_s16le", ".mp3": "libmp3lame", ".flac": "flac"}
_SAMPLE_BYTES = 2


def check(token: CancellationToken) -> None:
    if token.is_cancelled():
        raise InterruptedError("The call was cancelled.")


@contextmanager
def _opened(path: str) -> Iterator[InputContainer]:
    name = os.path.basename(path)
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no file {name!r}.")
    # FFmpeg gets an open file and no protocols, so neither a path nor a playlist can lead it elsewhere.
    try:
        with (
            open(path, "rb", opener=opener) as file,
            av.open(
                file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="replace"
            ) as media,
        ):
            yield media
    except av.FFmpegError as error:
        raise ValueError(f"Cannot read {name!r} as video or sound: {error.strerror}.") from error


def length(path: str) -> float:
    with _opened(path) as media:
        return _length(media)


def _length(media: InputContainer) -> float:
    if media.duration is not None:
        return media.duration / av.time_base
    # A live recording does not state its length.
    timed = (packet for packet in media.demux() if packet.pts is not None and packet.time_base)
    ends = (float(((each.pts or 0) + (each.duration or 0)) * (each.time_base or 0)) for each in timed)
    return max(ends, default=_start(media)) - _start(media)


def _start(media: InputContainer) -> float:
    return (media.start_time or 0) / av.time_base


def frame_at(path: str, seconds: float, token: CancellationToken) -> PIL.Image.Image:
    """The frame that is on screen at that time, upright."""
    if not 0 <= seconds <= (end := length(path)):
        raise ValueError(f"{seconds:g} s is outside the video, which is {end:.2f} s long.")
    # A seek should land on the key frame before. In a file with no index it may not; then start at the top.
    frame = _decode_to(path, seconds, token, seek=True) or _decode_to(path, seconds, token, seek=False)
    if frame is None:
        raise ValueError(f"{os.path.basename(path)!r} has no picture.")
    picture: PIL.Image.Image = frame.to_image()  # type: ignore[no-untyped-call]
    return picture.rotate(frame.rotation, expand=True)


def _decode_to(path: str, seconds: float, token: CancellationToken, *, seek: bool) -> av.VideoFrame | None:
    shown = None
    with _opened(path) as media:
        if not media.streams.video:
            return None
        target = _start(media) + seconds + 1e-3  # containers round their times
        if seek:
            media.seek(int(target * av.time_base))
        for frame in media.decode(video=0):
            check(token)
            if (frame.time or 0) > target:
                return shown if seek else shown or frame
            shown = frame
    return shown


def _sound(media: InputContainer, token: CancellationToken) -> Iterator[av.AudioFrame]:
    if not media.streams.audio:
        raise ValueError("The file has no sound.")
    resampler = av.AudioResampler("s16", "mono", RATE)
    for frame in media.decode(audio=0):
        check(token)
        yield from resampler.resample(frame)
    yield from resampler.resample(None)


def encoded_sound(path: str, suffix: str, token: CancellationToken) -> bytes:
    if suffix not in _CODECS:
        raise ValueError(f"The name of a sound file must end in one of {', '.join(_CODECS)}.")
    encoded = io.BytesIO()
    with _opened(path) as media, av.open(encoded, "w", format=suffix[1:]) as output:
        stream = output.add_stream(_CODECS[suffix], rate=RATE, layout="mono")
        assert isinstance(stream, av.AudioStream)
        for frame in _sound(media, token):
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return encoded.getvalue()


def sound_pieces(path: str, token: CancellationToken) -> Iterator[tuple[float, bytes]]:
    """The sound as WAV files of up to about `PIECE_SECONDS`, each with the time at which it starts."""
    samples, start = bytearray(), None
    with _opened(path) as media:
        for frame in _sound(media, token):
            if start is None:
                start = max(0, (frame.time or 0) - _start(media))
            samples += bytes(frame.planes[0])[: frame.samples * _SAMPLE_BYTES]
            if len(samples) >= PIECE_SECONDS * RATE * _SAMPLE_BYTES:
                cut = _pause_near_the_end(samples)
                yield start, _wav(samples[:cut])
                samples, start = samples[cut:], start + cut / (RATE * _SAMPLE_BYTES)
    if samples:
        yield start or 0, _wav(samples)


def _pause_near_the_end(samples: bytearray) -> int:
    """The middle of the quietest fifth of a second in the last ten seconds. A word that is cut is lost."""
    width = RATE // 5 * _SAMPLE_BYTES
    ends = range(len(samples), len(samples) - 50 * width, -width // 2)
    quietest = min(ends, key=lambda end: sum(map(abs, array("h", samples[end - width : end]))))
    return quietest - width // 2


def _wav(samples: bytearray) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, _SAMPLE_BYTES, RATE, 0, "NONE", ""))
        sound.writeframes(samples)
    return file.getvalue()


def encoded_picture(picture: PIL.Image.Image, suffix: str) -> bytes:
    if suffix not in (".png", ".jpg", ".jpeg"):
        raise ValueError("The name of a picture must end in .png or .jpg.")
    encoded = io.BytesIO()
    picture.save(encoded, "PNG" if suffix == ".png" else "JPEG", quality=85)
    return encoded.getvalue()
