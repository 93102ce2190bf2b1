"""A tool's schema in the form that model servers take.

An MCP server or an OpenAPI document may use all of JSON Schema, and of its older drafts. A model server
refuses the whole request if one tool's schema is beyond it, even when the model would never call that tool.
What is loosened here is still checked by the tool itself.
"""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

Schema = dict[str, Any]

_CHOICES = ("anyOf", "oneOf")
_NOT_AT_ROOT = ("allOf", *_CHOICES, "not", "enum", "const", "if", "then", "else", "$ref")
_HOLD_SCHEMAS = (
    "allOf",
    *_CHOICES,
    "not",
    "if",
    "then",
    "else",
    "items",
    "prefixItems",
    "additionalProperties",
)
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def plain_schema(parameters: Mapping[str, Any]) -> tuple[Schema, str]:
    """An object with properties, and the words that tell the model any rule which that can't express."""
    schema: Schema = _modern(dict(parameters))
    if not schema.keys() & _NOT_AT_ROOT:
        return schema, ""
    rules: list[Schema] = []
    properties, required = _gather(schema, schema, rules, frozenset())
    plain = {key: value for key, value in schema.items() if key not in _NOT_AT_ROOT}
    plain |= {"type": "object", "properties": properties, "required": required}
    words = " and ".join(json.dumps(rule, ensure_ascii=False) for rule in rules)
    return plain, words and f"The arguments must also fit this JSON schema: {words}"


def _gather(schema: Any, root: Schema, rules: list[Schema], seen: frozenset[str]) -> tuple[Schema, list[str]]:
    """Every property that `schema` may have, and those that it always needs."""
    if not isinstance(schema, dict):
        return {}, []
    properties, required = dict(schema.get("properties") or {}), list(schema.get("required") or ())
    parts = list(schema.get("allOf") or ())
    if (reference := schema.get("$ref")) and reference not in seen:
        parts.append(_resolved(reference, root))
        seen |= {reference}
    for part in parts:
        more, needed = _gather(part, root, rules, seen)
        properties |= {name: _both(properties.get(name), each) for name, each in more.items()}
        required += needed
    for options in (*(schema.get(key) or () for key in _CHOICES), (schema.get("then"), schema.get("else"))):
        found = [_gather(option, root, [], seen) for option in options]
        for name in dict.fromkeys(name for more, _ in found for name in more if name not in properties):
            kinds = list({json.dumps(more[name]): more[name] for more, _ in found if name in more}.values())
            properties[name] = kinds[0] if len(kinds) == 1 else {"anyOf": kinds}
        required += [name for _, needed in found[:1] for name in needed if all(name in n for _, n in found)]
    if rule := {key: schema[key] for key in _NOT_AT_ROOT if key in schema and key not in ("allOf", "$ref")}:
        rules.append(rule)
    return properties, list(dict.fromkeys(required))


def _both(first: Any, second: Any) -> Any:
    return {**second, **first} if isinstance(first, dict) and isinstance(second, dict) else second


def _resolved(reference: str, root: Schema) -> Any:
    """None for a reference to another document, which is never fetched."""
    found: Any = root if reference.startswith("#/") else None
    for name in reference.split("/")[1:]:
        found = found.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def _modern(schema: Any) -> Any:
    """Claude refuses the forms of older drafts, and OpenAI an array with no `items`."""
    if isinstance(schema, list):
        return list(map(_modern, schema))
    if not isinstance(schema, dict):
        return schema
    new = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_SCHEMAS:
            new[key] = _modern(value)
        elif key in _NAME_SCHEMAS and isinstance(value, dict):
            new[key] = {name: _modern(each) for name, each in value.items()}
    if isinstance(new.get("required"), bool):
        del new["required"]
    if isinstance(named := schema.get("properties"), dict):
        flagged = [
            name for name, each in named.items() if isinstance(each, dict) and each.get("required") is True
        ]
        if flagged:
            new["required"] = list(dict.fromkeys([*(new.get("required") or ()), *flagged]))
    for flag, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(new.get(flag), bool) and new.pop(flag) and bound in new:
            new[flag] = new.pop(bound)
    if isinstance(new.get("items"), list):
        new["prefixItems"] = new.pop("items")
    kind = new.get("type")
    if kind == "array" or (isinstance(kind, list) and "array" in kind):
        new.setdefault("items", {})
    return new


def argument_aliases(schema: Mapping[str, Any]) -> dict[str, str]:
    """Another name for each argument, such as `$filter`, that a server which is strict about them refuses."""
    return {
        name: f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', name)[:55]}_{zlib.crc32(name.encode(errors='replace')):08x}"
        for name in schema.get("properties") or ()
        if not _ARGUMENT_NAME.fullmatch(name)
    }


def with_aliases(schema: Schema) -> Schema:
    if not (aliases := argument_aliases(schema)):
        return schema
    properties = {aliases.get(name, name): each for name, each in schema["properties"].items()}
    required = [aliases.get(name, name) for name in schema.get("required") or ()]
    return {**schema, "properties": properties, "required": required}
