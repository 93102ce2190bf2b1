"""Structured message types, from a pydantic model or from its JSON schema."""

from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from typing import Annotated, Any, ForwardRef, Literal, Union
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, create_model

from greenroom.state import ComponentBase

from ._chat import StructuredMessage

_MAX_DEPTH = 64
_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}
_FORMATS = {"date": date, "date-time": datetime, "time": time, "duration": timedelta, "uuid": UUID}
_LIMITS = {
    "minimum": "ge",
    "maximum": "le",
    "exclusiveMinimum": "gt",
    "exclusiveMaximum": "lt",
    "multipleOf": "multiple_of",
    "minLength": "min_length",
    "maxLength": "max_length",
    "minItems": "min_length",
    "maxItems": "max_length",
    "pattern": "pattern",
}


class StructuredMessageFactory(ComponentBase[Any]):
    """Holds a `ContentModel`, given or built from a schema, and the `StructuredMessage` type for it."""

    component_type = "structured_message"

    def __init__(
        self,
        json_schema: Mapping[str, Any] | None = None,
        input_model: type[BaseModel] | None = None,
        format_string: str | None = None,
        content_model_name: str | None = None,
    ) -> None:
        if json_schema:
            input_model = schema_to_pydantic_model(json_schema, content_model_name or "GeneratedContentModel")
        if input_model is None:
            raise ValueError("Either `json_schema` or `input_model` must be provided.")
        self.format_string, self.ContentModel = format_string, input_model
        self.StructuredMessage: type[StructuredMessage[Any]] = StructuredMessage[input_model]  # type: ignore[valid-type]


def schema_to_pydantic_model(
    schema: Mapping[str, Any], model_name: str = "GeneratedModel"
) -> type[BaseModel]:
    """A model for an object's JSON schema. Raises `ValueError` for a part that it cannot express.

    Those are `not`, `if`, an `allOf` of several, an outside reference, and nesting past 64 levels.
    """
    reader = _Reader(schema)
    model = reader.follow("#", model_name, 0)
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise ValueError("The schema must describe an object with properties")
    for each in reader.models:
        each.model_rebuild(_types_namespace=reader.resolved)
    return model


class _Reader:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._labels: dict[str, str] = {}
        self.resolved: dict[str, Any] = {}
        self.models: list[type[BaseModel]] = []

    def follow(self, ref: str, name: str, depth: int) -> Any:
        # A forward reference is evaluated, so it holds a label of ours and no text of the schema's.
        if ref not in self._labels:
            label = self._labels[ref] = f"Ref{len(self._labels)}"
            self.resolved[label] = self._read(self._find(ref), name, depth)
        return self.resolved.get(self._labels[ref], ForwardRef(self._labels[ref]))

    def _find(self, ref: str) -> Any:
        part: Any = {"#": self._root}
        for key in ref.split("/"):
            if not isinstance(part, Mapping) or key not in part:
                raise ValueError(f"The schema does not hold {ref!r}, which it refers to")
            part = part[key]
        return part

    def _read(self, schema: Any, name: str, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError(f"The schema nests more than {_MAX_DEPTH} deep")
        if schema is True:
            return Any
        if not isinstance(schema, Mapping):
            raise ValueError(f"The schema of {name} must be an object, not {schema!r}")
        kind = self._kind(schema, name, depth + 1)
        limits = {ours: schema[theirs] for theirs, ours in _LIMITS.items() if theirs in schema}
        return Annotated[kind, Field(**limits)] if limits else kind

    def _kind(self, schema: Mapping[str, Any], name: str, depth: int) -> Any:
        match schema:
            case {"$ref": str(ref)}:
                return self.follow(ref, ref.rpartition("/")[2], depth)
            case {"const": value}:
                return Literal[value]
            case {"enum": list(values)}:
                return Literal[tuple(values)]
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": [_] as options}:
                return Union[tuple(self._read(each, name, depth) for each in options)]  # noqa: UP007
            case {"allOf": _} | {"not": _} | {"if": _}:
                raise ValueError(f"The schema of {name} uses allOf, not or if, which are not supported")
            case {"type": list(kinds)}:
                return self._kind(
                    {"anyOf": [{**schema, "type": kind} for kind in dict.fromkeys(kinds)]}, name, depth
                )
            case {"type": str(kind)} if kind in _SCALARS:
                return _FORMATS.get(schema.get("format", ""), str) if kind == "string" else _SCALARS[kind]
            case {"type": "array", "prefixItems": list(items)}:
                return tuple[tuple(self._read(each, name, depth) for each in items)]  # type: ignore[misc]
            case {"type": "array"}:
                return list[self._read(schema.get("items", True), name, depth)]  # type: ignore[misc]
            case {"type": kind} if kind != "object":
                raise ValueError(f"The schema of {name} has the unknown type {kind!r}")
            case {"properties": dict()}:
                return self._model(schema, name, depth)
            case {"type": "object"}:
                return dict[str, self._read(schema.get("additionalProperties") or True, name, depth)]  # type: ignore[misc]
        return Any

    def _model(self, schema: Mapping[str, Any], name: str, depth: int) -> type[BaseModel]:
        fields: dict[str, Any] = {}
        for key, part in schema["properties"].items():
            if key.startswith("_") or key == "model_config":
                raise ValueError(f"A pydantic model cannot have a field named {key!r}")
            kind = self._read(part, f"{name}_{key}", depth)
            notes = {} if part is True else part
            default = ... if key in schema.get("required", ()) else notes.get("default")
            field = Field(default, description=notes.get("description"))
            fields[key] = (Union[kind, None] if default is None else kind, field)  # noqa: UP007
        config = ConfigDict(extra="forbid" if schema.get("additionalProperties") is False else "ignore")
        self.models.append(create_model(name, __config__=config, __doc__=schema.get("description"), **fields))
        return self.models[-1]
