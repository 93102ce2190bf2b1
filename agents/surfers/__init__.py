"""Assistants that read files, browse the web and watch videos. Each needs its extra only once it acts."""

from ._files import FileSurfer
from ._guard import AddressPolicy
from ._transcribers import LocalTranscriber, OpenAITranscriber, Segment, Transcriber
from ._video import VideoSurfer
from ._video_tools import (
    extract_audio,
    get_screenshot_at,
    get_video_length,
    save_screenshot,
    transcribe_audio_with_timestamps,
    transcribe_video_screenshot,
)
from ._web import MultimodalWebSurfer

__all__ = [
    "AddressPolicy",
    "FileSurfer",
    "LocalTranscriber",
    "MultimodalWebSurfer",
    "OpenAITranscriber",
    "Segment",
    "Transcriber",
    "VideoSurfer",
    "extract_audio",
    "get_screenshot_at",
    "get_video_length",
    "save_screenshot",
    "transcribe_audio_with_timestamps",
    "transcribe_video_screenshot",
]
