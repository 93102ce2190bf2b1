"""Keeps the library's methods apart from a subclass's members that happen to have their names."""

import inspect


def implementer(cls: type, name: str) -> type:
    """The class of `cls` whose method `name` the library calls.

    AutoGen's classes leave such names free. So where a built-in class has the method, a subclass overrides
    it only by taking the same parameters, and one that has none cannot be overridden.
    """
    classes = [base for base in cls.__mro__ if name in vars(base)]
    built_in = next(base for base in classes if base.__module__.startswith("greenroom."))
    method = vars(built_in)[name]
    if getattr(method, "__isabstractmethod__", False):
        return classes[0]
    for base in classes[: classes.index(built_in)]:
        if _parameters(method) and _parameters(vars(base)[name]) == _parameters(method):
            return base
    return built_in


def _parameters(member: object) -> list[str]:
    return list(inspect.signature(member).parameters)[1:] if inspect.isfunction(member) else []
