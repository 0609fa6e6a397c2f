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
    r"(api|access|secret|private)_?keys?$|secrets?$|password|authorization|credentials?$|(^|_)token$"
)
_OF_TEXT = re.compile(r"(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|start|end|stop|answer|think)_token$")
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]+@")
# What a model's config says of its files, or of how it is run, and not of what it computes.
_INCIDENTAL = ("transformers_version", "dtype", "architectures", "use_cache", "gradient_checkpointing")
NOT_SAVED = "<not saved>"
_DIGEST = "digest:"
_MOST_SHOWN = 20
_MOST_NESTED = 6


def is_secret(name: object, value: Any) -> bool:
    """Text, or a list of it, under a name that says that it is a credential."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", str(name)).lower()
    texts = value if isinstance(value, list | tuple) else [value]
    is_text = bool(texts) and all(isinstance(each, str) for each in texts)
    return is_text and bool(_SECRET.search(words)) and not _OF_TEXT.search(words)


def without_secrets(settings: Any) -> Any:
    """`settings` with `NOT_SAVED` for each credential, and with no login in a URL."""
    if isinstance(settings, list):
        return [without_secrets(each) for each in settings]
    if isinstance(settings, dict):
        return {
            name: NOT_SAVED if is_secret(name, value) else without_secrets(value)
            for name, value in settings.items()
        }
    return _LOGIN_IN_URL.sub("", settings) if isinstance(settings, str) else settings


def hidden_in(settings: Any, name: str = "") -> list[str]:
    """The names of what `without_secrets` would change."""
    if isinstance(settings, dict | list):
        parts = settings.items() if isinstance(settings, dict) else enumerate(settings)
        return [
            found
            for key, value in parts
            for found in ([f"{name}{key}"] if is_secret(key, value) else hidden_in(value, f"{name}{key}."))
        ]
    return [name[:-1]] if without_secrets(settings) != settings and isinstance(settings, str) else []


def config_settings(name: str, config: Mapping[Any, Any]) -> Settings:
    """Value by value, so that a key which a later Transformers adds is no difference."""
    settings: Settings = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            settings |= config_settings(f"{name}.{key}", value)
        elif not str(key).startswith("_") and key not in _INCIDENTAL:
            settings[f"{name}.{key}"] = json.loads(json.dumps(value, default=str))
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
    if is_secret(name.rpartition(".")[2], value) or depth > _MOST_NESTED:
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
        if any(each.is_meta for each in value.parameters()):
            return {}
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
