"""Pictures in messages."""

import base64
import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic_core import core_schema

from greenroom.runtime import needs_extra

if TYPE_CHECKING:
    import PIL.Image

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


class Image:
    """An encoded PNG, JPEG, GIF or WebP picture, compared by value.

    Built from such bytes, or from a Pillow image. As a pydantic field it dumps as `{"data": base64}`.

    `from_file`, `from_base64` and `from_uri` keep the bytes as they are. Only `from_pil` and `image` need
    Pillow.
    """

    __slots__ = ("_data", "_media_type")

    def __init__(self, image: "bytes | PIL.Image.Image") -> None:
        if not isinstance(image, bytes):
            buffer = io.BytesIO()
            image.convert("RGB").save(buffer, format="PNG")
            image = buffer.getvalue()
        media_type = next((name for name, start in _SIGNATURES.items() if re.match(start, image)), None)
        if media_type is None:
            raise ValueError(
                "The data is not a PNG, JPEG, GIF or WebP image. "
                "Open other formats with Pillow and use Image.from_pil."
            )
        self._data = image
        self._media_type = media_type

    @classmethod
    def from_pil(cls, pil_image: "PIL.Image.Image") -> Self:
        return cls(pil_image)

    @classmethod
    def from_base64(cls, base64_str: str) -> Self:
        return cls(base64.b64decode(base64_str))

    @classmethod
    def from_file(cls, file_path: str | Path) -> Self:
        return cls(Path(file_path).read_bytes())

    @classmethod
    def from_uri(cls, uri: str) -> Self:
        """Read a `data:` URI. Nothing is ever fetched."""
        header = re.match(r"data:image/\w+;base64,", uri)
        if header is None:
            raise ValueError("An image URI must start like 'data:image/png;base64,'.")
        return cls.from_base64(uri[header.end() :])

    @property
    def image(self) -> "PIL.Image.Image":
        """A decoded copy, as a Pillow image."""
        with needs_extra("images"):
            import PIL.Image
        return PIL.Image.open(io.BytesIO(self._data))

    @property
    def media_type(self) -> str:
        return self._media_type

    @property
    def data_uri(self) -> str:
        return f"data:{self._media_type};base64,{self.to_base64()}"

    def to_base64(self) -> str:
        return base64.b64encode(self._data).decode()

    def to_openai_format(self, detail: Literal["auto", "low", "high"] = "auto") -> dict[str, Any]:
        """The picture as a part of a Chat Completions message."""
        return {"type": "image_url", "image_url": {"url": self.data_uri, "detail": detail}}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self._data == other._data

    def __hash__(self) -> int:
        return hash(self._data)

    def __repr__(self) -> str:
        return f"<Image {self._media_type}, {len(self._data)} bytes>"

    def _repr_html_(self) -> str:
        return f'<img src="{self.data_uri}"/>'

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        dumped = core_schema.typed_dict_schema(
            {"data": core_schema.typed_dict_field(core_schema.str_schema())}
        )
        loaded = core_schema.no_info_after_validator_function(lambda d: cls.from_base64(d["data"]), dumped)
        return core_schema.json_or_python_schema(
            json_schema=loaded,
            python_schema=core_schema.union_schema([core_schema.is_instance_schema(cls), loaded]),
            serialization=core_schema.plain_serializer_function_ser_schema(
                # In a union, pydantic offers this serializer the other members' values too.
                lambda value: {"data": value.to_base64()} if isinstance(value, cls) else value
            ),
        )
