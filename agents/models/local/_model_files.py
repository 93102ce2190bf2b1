"""Finds, downloads or makes the GGUF file for a model."""

import hashlib
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from greenroom.runtime import needs_extra

from .._errors import ModelUnavailableError
from ._gguf import Checkpoint

with needs_extra("local"):
    import httpx2
    import huggingface_hub
    import platformdirs

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<variant>[\w.-]+))?")
_PREFERRED = ("q4_k_m", "q8_0")
_SHARD = re.compile(r"-\d{5}-of-(?=\d{5}\.gguf$)")


def gguf_file(model: str) -> Path:
    """`model` is a GGUF file, a folder, or a hub name, which may end in a variant such as `:Q8_0`."""
    path = Path(model).expanduser().absolute()
    if path.is_file():
        return path
    if path.is_dir():
        found = _choose(file.name for file in path.iterdir())
        return path / found if found else _converted(path)
    name = _HUB_NAME.fullmatch(model)
    if name is None or (model.endswith(".gguf") and not name["variant"]):
        raise FileNotFoundError(
            f"The model {model!r} is not a file, a folder or a hub name like 'owner/name'."
        )
    # A note of where the file is lets later starts do without the network.
    note = _cache_path(model, ".txt")
    if note.is_file() and (known := Path(note.read_text("utf-8"))).is_file():
        return known
    try:
        file = _download(name["repository"], name["variant"])
    except (
        huggingface_hub.errors.HfHubHTTPError,
        httpx2.HTTPError,
        ConnectionError,
        FileNotFoundError,
    ) as error:
        raise ModelUnavailableError(f"The model {model!r} could not be downloaded: {error}") from error
    _write_atomically(note, lambda scratch: scratch.write_text(str(file), "utf-8"))
    return file


def _download(repository: str, variant: str | None) -> Path:
    def fetch(*patterns: str) -> Path:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(patterns)))

    files = [file.rfilename for file in huggingface_hub.model_info(repository).siblings or ()]
    if found := _choose(file for file in files if (variant or "").lower() in file.lower()):
        return fetch(_SHARD.sub("-*-of-", found)) / found
    if variant:
        raise ValueError(f"{repository} has no GGUF file with {variant!r} in its name.")
    Checkpoint(fetch("*.json", "*.jinja"))  # refuse an unknown layout before fetching its weights
    return _converted(fetch("*.safetensors"))


def _choose(files: Iterable[str]) -> str | None:
    """The most useful GGUF file, or the first shard of it."""
    models = [file for file in files if file.endswith(".gguf") and "mmproj" not in file]
    return min(
        models, key=lambda file: ([kind not in file.lower() for kind in _PREFERRED], file), default=None
    )


def _converted(folder: Path) -> Path:
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(folder.iterdir())]
    target = _cache_path(f"{folder.resolve()} {stamps}", ".gguf")
    if not target.is_file():
        _write_atomically(target, Checkpoint(folder).convert)
    return target


def _cache_path(key: str, suffix: str) -> Path:
    name = hashlib.sha256(key.encode()).hexdigest()[:24]
    return platformdirs.user_cache_path("greenroom") / "models" / f"{name}{suffix}"


def _write_atomically(target: Path, write: Callable[[Path], object]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        scratch = Path(folder, target.name)
        write(scratch)
        scratch.replace(target)
