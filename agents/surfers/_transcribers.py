"""Speech to text."""

import io
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from greenroom.state import ComponentBase

if TYPE_CHECKING:
    import openai

_loading = threading.Lock()  # not on the transcriber, which could then not be copied


class Segment(NamedTuple):
    """What was said between two times, in seconds."""

    start: float
    end: float
    text: str


class Transcriber(Protocol):
    def __call__(self, sound: bytes, /) -> Iterable[Segment]:
        """Transcribe a 16 kHz mono WAV file of up to about ten minutes. It is called in a thread."""


class LocalTranscriber(ComponentBase[Any]):
    """Whisper on this machine. `model` is a Hugging Face name or a folder, and is loaded on first use.

    It has one `model.safetensors`, or is in CTranslate2's format. faster-whisper runs it, with no PyTorch.
    """

    component_type = "transcriber"

    def __init__(
        self, model: str | os.PathLike[str] = "openai/whisper-tiny", *, language: str | None = None
    ) -> None:
        self._model, self._language = os.fspath(model), language
        self._whisper: Any = None

    def __call__(self, sound: bytes, /) -> Iterator[Segment]:
        from ._whisper import load

        with _loading:
            self._whisper = self._whisper or load(self._model)
        # Without the filter, Whisper makes up words for silence.
        segments, _ = self._whisper.transcribe(io.BytesIO(sound), language=self._language, vad_filter=True)
        return (Segment(each.start, each.end, each.text) for each in segments)


class OpenAITranscriber(ComponentBase[Any]):
    """OpenAI's transcription endpoint, with a model that gives times.

    By default, `client` is made from the `OPENAI_*` variables.
    """

    component_type = "transcriber"

    def __init__(
        self, model: str = "whisper-1", *, language: str | None = None, client: "openai.OpenAI | None" = None
    ) -> None:
        self._model, self._language, self._client = model, language, client

    def __call__(self, sound: bytes, /) -> list[Segment]:
        import openai

        with nullcontext(self._client) if self._client else openai.OpenAI() as client:
            reply = client.audio.transcriptions.create(
                file=("sound.wav", sound, "audio/wav"),
                model=self._model,
                language=self._language or openai.omit,
                response_format="verbose_json",
                timestamp_granularities=["segment"],
            )
        if reply.text.strip() and not reply.segments:
            raise ValueError(f"The model {self._model!r} gave a transcript with no times.")
        return [Segment(each.start, each.end, each.text) for each in reply.segments or ()]
