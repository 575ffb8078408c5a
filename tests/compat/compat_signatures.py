"""Signatures as plain data."""

import inspect
import pkgutil

VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def parameters(path):
    """`[name, kind, repr of the default or None]` for each. A constructor's `**options` lead on to its bases'."""
    target = pkgutil.resolve_name(path)
    functions = [target]
    if inspect.isclass(target):
        functions = [vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base)]
    found = {}
    for depth, function in enumerate(functions):
        own = inspect.signature(function).parameters.values()
        for parameter in own:
            default = None if parameter.default is parameter.empty else repr(parameter.default)
            if type(parameter.default) is object:
                default = "not given"
            if not depth:
                found[parameter.name] = [parameter.name, parameter.kind.name, default]
            elif default is not None:
                found.setdefault(parameter.name, [parameter.name, "INHERITED", default])
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
            break
    return [row for name, row in found.items() if name not in ("self", "cls")]
