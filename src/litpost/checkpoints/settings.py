"""A run's settings as plain values, so that a resume can name what differs."""

import hashlib
import inspect
import json
import re
from collections.abc import Mapping
from functools import partial
from numbers import Integral, Real
from os import PathLike
from typing import Any

from torch import nn

from litpost.models.digests import weights_digest

Settings = dict[str, Any]

_SECRET = re.compile(
    r"api_?key|secret|password|authorization|(^|(?<!bos)(?<!eos)(?<!pad)_)token$", re.IGNORECASE
)
_DIGEST = "digest:"
_MOST_SHOWN = 20
_MOST_NESTED = 6


def is_secret(name: object) -> bool:
    return bool(_SECRET.search(str(name)))


def without_secrets(settings: Any) -> Any:
    """`settings` with null for every string whose name says that it is a credential."""
    if isinstance(settings, list):
        return [without_secrets(each) for each in settings]
    if isinstance(settings, dict):
        return {
            name: None if isinstance(value, str) and is_secret(name) else without_secrets(value)
            for name, value in settings.items()
        }
    return settings


def constructor_arguments(instance: object) -> dict[str, Any]:
    """The arguments, defaults included, of every constructor of `instance` that is running now."""
    arguments: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        names, _, _, values = inspect.getargvalues(frame)
        if frame.f_code.co_name == "__init__" and names and values.get(names[0]) is instance:
            arguments = {name: values.get(name) for name in names[1:]} | arguments
        elif arguments:
            break
    return arguments


def digest(value: Any) -> str:
    """Stands for a value that is too large or too private to store."""
    return _DIGEST + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def described(name: str, value: Any, is_private: bool = False, depth: int = 0) -> Settings:
    """`value` under `name`, and its parts under longer names.

    A function is its name. An object is its class and the attributes named like its constructor's
    arguments. Text in other people's objects may be a credential, so only its digest is kept.
    """
    if is_secret(name.rpartition(".")[2]) or depth > _MOST_NESTED:
        return {}
    if value is None or isinstance(value, bool):
        return {name: value}
    if isinstance(value, Real):
        return {name: int(value) if isinstance(value, Integral) else float(value)}
    if isinstance(value, str | PathLike):
        return {name: digest(str(value)) if is_private else str(value)}
    if (
        isinstance(value, list | tuple)
        and 0 < len(value) <= _MOST_SHOWN
        and all(type(each) in (int, float) for each in value)
    ):
        return {name: list(value)}
    if isinstance(value, nn.Module):
        return {name: digest(weights_digest(value.state_dict().items()))}
    summary, parts = _summary_and_parts(value)
    is_private |= type(value).__module__.partition(".")[0] not in ("litpost", "builtins")
    settings = {name: summary}
    for key, part in parts.items():
        settings |= described(f"{name}.{key}", part, is_private, depth + 1)
    is_collection = isinstance(value, Mapping | list | tuple | set | frozenset)
    return {name: digest(settings)} if is_collection and len(parts) > _MOST_SHOWN else settings


def _summary_and_parts(value: Any) -> tuple[str, Mapping[Any, Any]]:
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(map(str, value))) + "}", value
    if isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, list | tuple) else sorted(value, key=str)
        return f"a list of {len(items)}", dict(enumerate(items))
    if isinstance(value, partial):
        return "partial", {"function": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__, {}
    code = getattr(inspect.unwrap(type(value).__init__), "__code__", None)
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()
    return type(value).__name__, {name: getattr(value, name) for name in names if hasattr(value, name)}


def differences(saved: Settings, current: Settings) -> list[str]:
    """Only names that both have: a part that one lacks shows in its whole, or is an option added since."""
    lines, named = [], list[str]()
    for name, value in current.items():
        old = saved.get(name, value)
        if repr(old) != repr(value) and old != value and not name.startswith(tuple(named)):
            is_opaque = any(str(each).startswith(_DIGEST) for each in (old, value))
            lines.append(f"{name}: changed" if is_opaque else f"{name}: was {old}, is now {value}")
            named.append(f"{name}.")
    return lines


def readable(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if not str(value).startswith(_DIGEST)}
