"""From a function's signature to a model of its arguments, and from that to a JSON schema."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel, Field, create_model
from pydantic.fields import FieldInfo

from greenroom.runtime import CancellationToken

from ..models import ParametersSchema

TOKEN_PARAMETER = "cancellation_token"
_TAKEN = frozenset(dir(BaseModel))


def unwrap(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, partial):
        function = function.func
    if hasattr(function, "__wrapped__"):  # as an actor's handler has
        function = inspect.unwrap(function, stop=inspect.isroutine)
    return function


def type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    target = unwrap(function)
    return get_type_hints(target if inspect.isroutine(target) else type(target).__call__, include_extras=True)


def arguments_model(name: str, function: Callable[..., Any]) -> type[BaseModel]:
    """What a `partial` has bound is left out, so that a model can neither see it nor replace it."""
    hints = type_hints(function)
    hidden = {TOKEN_PARAMETER, *getattr(function, "keywords", ())}
    fields: dict[str, Any] = {}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in hidden or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.name not in hints:
            raise TypeError(f"The parameter {parameter.name!r} of the tool {name!r} needs a type annotation")
        hint = hints[parameter.name]
        notes = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        description = next((note for note in notes if isinstance(note, str)), parameter.name)
        if not any(isinstance(note, FieldInfo) and note.description for note in (*notes, parameter.default)):
            hint = Annotated[hint, Field(description=description)]
        if (field := _field_name(parameter.name)) != parameter.name:
            hint = Annotated[hint, Field(alias=parameter.name)]
        fields[field] = (hint, ... if parameter.default is parameter.empty else parameter.default)
    return create_model(f"{name}args", **fields)


def bind_arguments(function: Callable[..., Any], args: BaseModel, token: CancellationToken) -> partial[Any]:
    """The call that an instance of `arguments_model` stands for."""
    values = {**vars(args), TOKEN_PARAMETER: token}
    positional, named = [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            positional.append(values[_field_name(name)])
        elif _field_name(name) in values:
            named[name] = values[_field_name(name)]
    return partial(function, *positional, **named)


def _field_name(parameter: str) -> str:
    """Pydantic keeps some names, such as `json` and `_id`, for itself."""
    return f"arg_{parameter}" if parameter.startswith(("_", "model_")) or parameter in _TAKEN else parameter


def _close_objects(node: Any) -> None:
    """A strict server wants each object to require every key that it has, and to allow no other."""
    if not isinstance(node, dict):
        return
    if node.get("type") == "object":
        if node.setdefault("additionalProperties", False) is not False:
            raise ValueError("A strict tool can't take a dict, or a model that allows extra fields")
        node["required"] = list(node.setdefault("properties", {}))
    if node.get("default", ...) is None:
        del node["default"]
    members = [each for key in ("anyOf", "oneOf", "allOf", "prefixItems") for each in node.get(key, ())]
    for child in [*node.get("properties", {}).values(), node.get("items"), *members]:
        _close_objects(child)


def parameters_schema(arguments: type[BaseModel], strict: bool = False) -> ParametersSchema:
    """Definitions are written in place, as many servers can't follow `$ref`. Only recursive ones remain."""
    schema = arguments.model_json_schema()
    definitions = schema.pop("$defs", {})
    if strict:
        for node in [*definitions.values(), *schema.get("properties", {}).values()]:
            _close_objects(node)
    recursive = False

    def inline(node: Any, within: frozenset[str]) -> Any:
        nonlocal recursive
        if isinstance(node, list):
            return [inline(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        if isinstance(node.get("$ref"), str):
            name = node["$ref"].rpartition("/")[2]
            if name in within:
                recursive = True
                return node
            beside = {key: value for key, value in node.items() if key != "$ref"}
            return inline(definitions[name] | beside, within | {name})
        return {key: inline(value, within) for key, value in node.items()}

    schema = inline(schema, frozenset())
    parameters: Any = {
        "type": "object",
        "properties": schema.get("properties", {}),
        "required": schema.get("required", []),
        "additionalProperties": schema.get("additionalProperties", False),
    }
    return parameters | {"$defs": definitions} if recursive else parameters  # type: ignore[no-any-return]
