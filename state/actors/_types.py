"""What the annotations of a typed actor promise, checked once and then for each call."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

_NOT_DATA = {"callable": "a function", "generator": "an iterator", "is-subclass": "a class"}


def adapter(annotation: Any, what: str) -> TypeAdapter[Any]:
    """Raise `TypeError` unless values of this type can be stored."""
    try:
        made = TypeAdapter[Any](annotation)
        made.rebuild()
    except (PydanticUserError, NameError) as error:
        reason = str(error).partition(". ")[0]
        raise TypeError(f"{what} can't be stored. Use plain data, a dataclass or a model. {reason}") from None
    if problem := next(_problems(made.core_schema), None):
        raise TypeError(f"{what} can't be stored, since it holds {problem}")
    return made


def _problems(schema: Any) -> Iterator[str]:
    if isinstance(schema, list | tuple):
        for each in schema:
            yield from _problems(each)
    elif isinstance(schema, dict):
        kind = schema.get("type")
        if kind == "is-instance" and not hasattr(schema["cls"], "__get_pydantic_core_schema__"):
            yield f"a {schema['cls'].__name__}"
        elif isinstance(kind, str) and kind in _NOT_DATA:
            yield _NOT_DATA[kind]
        elif kind in ("json-or-python", "lax-or-strict"):  # pydantic's own types check instances in one half
            yield from _problems(schema.get("json_schema") or schema["lax_schema"])
        else:
            yield from _problems(
                [v for k, v in schema.items() if k not in ("metadata", "serialization", "default")]
            )


class Parameters:
    """Those of a handler or a query, less `self`."""

    def __init__(self, function: Callable[..., Any], names: dict[str, Any]) -> None:
        self._name, signature = function.__qualname__, inspect.signature(function)
        self._signature = signature.replace(parameters=list(signature.parameters.values())[1:])
        try:
            hints = get_type_hints(function, localns=names, include_extras=True)
        except NameError as error:
            raise TypeError(f"Cannot resolve the annotations of {self._name}: {error}") from None
        self.annotations = {name: hints.get(name, Any) for name in self._signature.parameters}
        self.result = hints.get("return", Any)
        for parameter in self._signature.parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"{self._name} can't take {parameter}: a stored call names each argument")
        self._adapters = {
            name: adapter(annotation, f"The argument {name!r} of {self._name}")
            for name, annotation in self.annotations.items()
        }
        adapter(self.result, f"The result of {self._name}")
        self._positional = [
            name for name, each in self._signature.parameters.items() if each.kind is not each.KEYWORD_ONLY
        ]
        self._required = {
            name for name, each in self._signature.parameters.items() if each.default is each.empty
        }

    def checked(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, each as its annotation has it. Those left at their defaults are not sent."""
        given = dict(zip(self._positional, args, strict=False), **keywords)
        if len(given) != len(args) + len(keywords) or not self.takes(given):
            try:
                self._signature.bind(*args, **keywords)
            except TypeError as error:
                raise TypeError(f"{self._name}: {error}") from None
        checked = {}
        for name, validator in self._adapters.items():
            if name in given:
                try:
                    checked[name] = validator.validate_python(given[name])
                except ValidationError as error:
                    first = error.errors()[0]
                    place = ".".join(map(str, (name, *first["loc"])))
                    raise TypeError(f"{self._name}: the argument {place} is wrong. {first['msg']}") from None
        return checked

    def takes(self, arguments: dict[str, Any]) -> bool:
        return self._required <= arguments.keys() <= self._adapters.keys()
