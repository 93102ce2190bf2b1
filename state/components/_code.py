"""Functions and classes as settings."""

import ast
import builtins
import hashlib
import inspect
import linecache
import symtable
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from ._model import ConfigError
from ._names import find, name_of
from ._trust import need_trust

# What a config built remembers how it was written, so that it can be dumped again.
_SOURCE, _SCHEMA = "_config_source_code", "_config_json_schema"


def write_class(cls: type) -> dict[str, Any]:
    if _SCHEMA in vars(cls):
        return {"json_schema": vars(cls)[_SCHEMA]}
    generic = getattr(cls, "__pydantic_generic_metadata__", {})
    if generic.get("origin"):
        return write_class(generic["origin"]) | {"of": [write_class(each) for each in generic["args"]]}
    if name := name_of(cls):
        return {"class": name}
    raise ConfigError(f"a config cannot name the class {cls.__qualname__}: define it at the top of a module")


def read_class(data: Mapping[str, Any], bases: tuple[type, ...]) -> type:
    cls: Any
    if "json_schema" in data:
        schema, factory = data["json_schema"], find("greenroom.agents.messages.StructuredMessageFactory")
        cls = factory(schema, content_model_name=schema.get("title")).ContentModel
        setattr(cls, _SCHEMA, schema)
    else:
        cls = find(data["class"])
    if not (isinstance(cls, type) and issubclass(cls, bases)):
        raise ConfigError(f"{data.get('class', 'the model')} is not a subclass of {bases[0].__name__}")
    if "of" in data:
        cls = cls[tuple(read_class(each, (object,)) for each in data["of"])]  # type: ignore[index]
    return cls  # type: ignore[no-any-return]


def write_function(function: Callable[..., Any]) -> dict[str, str]:
    """Its source, if that and some imports are all that it needs, or else its name."""
    try:
        return {"source_code": _source(function)}
    except ConfigError as error:
        if name := name_of(function):
            return {"function": name}
        raise ConfigError(f"{error}: use a function defined at the top of a module") from None


def read_function(data: Mapping[str, str]) -> Any:
    if "function" in data:
        need_trust(f"this would let the config call {data['function']!r}")
        if not callable(function := find(data["function"])):
            raise ConfigError(f"{data['function']!r} is not a function")
        return function
    need_trust("loading this would run its source code")
    source = data["source_code"]
    namespace: dict[str, Any] = {"__name__": "<config>"}
    try:
        # Tracebacks look for the source by this name, and so does an executor that is given the function.
        file = f"<config {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        tree = ast.parse(source, file)
        exec(compile(tree, file, "exec"), namespace)
    except Exception as error:
        raise ConfigError(f"the source code raised {type(error).__name__}: {error}") from error
    names = [each.name for each in tree.body if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]
    if not names:
        raise ConfigError("the source code defines no function")
    function = namespace[names[-1]]
    if isinstance(function, FunctionType) and function.__globals__ is namespace:
        namespace[_SOURCE] = function, source
    return function


def _source(function: Callable[..., Any]) -> str:
    if not isinstance(function, FunctionType):
        raise ConfigError(f"a {type(function).__name__} cannot be written in a config")
    loaded, source = function.__globals__.get(_SOURCE, (None, ""))
    if loaded is function:
        return str(source)
    name = function.__name__
    if name == "<lambda>":
        raise ConfigError("a lambda cannot be written in a config")
    try:
        source = _dedent(inspect.getsource(function.__code__))
        [node] = ast.parse(source).body
    except (OSError, SyntaxError, ValueError):
        raise ConfigError(f"the source of {name} is not to be had") from None
    if vars(function) or getattr(node, "decorator_list", None) or getattr(node, "name", None) != name:
        raise ConfigError(f"{name} is more than its source, as it is decorated or has attributes")
    imports = "".join(f"{line}\n" for line in sorted(set(_imports(function, source))))
    return f"{imports}\n{source}" if imports else source


def _dedent(source: str) -> str:
    """Through the syntax tree, since to trim each line would change a string that spans lines."""
    if not source[:1].isspace():
        return source
    [block] = ast.parse(f"if True:\n{source}").body
    return f"{ast.unparse(block.body)}\n"  # type: ignore[attr-defined]


def _imports(function: FunctionType, source: str) -> Iterator[str]:
    """The statements that give the source each name that it takes from outside itself."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    quoted = [hint for hint in function.__annotations__.values() if isinstance(hint, str)]
    code = "\n".join([source, *quoted])
    for name in _outer_names(symtable.symtable(code, "<config>", "exec")) - {function.__name__}:
        if name not in scope and hasattr(builtins, name):
            continue
        value = scope.get(name)
        home = getattr(value, "__module__", None) or ""
        if isinstance(value, ModuleType):
            yield f"import {value.__name__}" + ("" if value.__name__ == name else f" as {name}")
        elif home not in (function.__module__, "__main__") and (full := name_of(value)):
            module, _, attribute = full.rpartition(".")
            yield f"from {module} import {attribute}" + ("" if attribute == name else f" as {name}")
        else:
            raise ConfigError(f"{function.__name__} uses {name!r}, which is not in its source")
    for node in ast.walk(ast.parse(code)):  # `import urllib` does not bring `urllib.parse`
        dotted = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
        if dotted in sys.modules and isinstance(scope.get(dotted.partition(".")[0]), ModuleType):
            yield f"import {dotted}"


def _outer_names(table: symtable.SymbolTable) -> set[str]:
    own = {each.get_name() for each in table.get_symbols() if each.is_global()}
    return own.union(*map(_outer_names, table.get_children()))
