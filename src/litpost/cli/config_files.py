"""Config files: mistakes that the parser would pass over or misreport, and secrets not to be saved."""

import argparse
import re
from pathlib import Path
from typing import Any

import yaml

from litpost.errors import UsageError, require

_SECRET = re.compile(
    r"api_?key|secret|password|authorization|(^|(?<!bos)(?<!eos)(?<!pad)_)token$", re.IGNORECASE
)


def check_config_files(arguments: list[str]) -> None:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("-c", "--config", action="append", nargs="?", default=[])
    for name in finder.parse_known_args(arguments)[0].config:
        if not name or not Path(name).is_file():
            continue
        try:
            with Path(name).open(encoding="utf-8-sig") as file:
                root = yaml.compose(file, yaml.SafeLoader)
        except (yaml.YAMLError, UnicodeDecodeError) as error:
            raise UsageError(f"{name} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from error
        require(isinstance(root, yaml.MappingNode), f"{name} must hold the sections trainer, model and data.")
        _check_mappings(root, name, set())


def _check_mappings(node: yaml.Node | None, name: str, visited: set[yaml.Node]) -> None:
    if node is None or node in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(node)
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children, keys = [value for _, value in node.value], [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            where = f"{name}, line {key.start_mark.line + 1}"
            require(key.value not in keys[:index], f"{where}: {key.value!r} is given twice.")
            require(
                "class_path" not in keys or key.value in ("class_path", "init_args", "dict_kwargs", "<<"),
                f"{where}: {key.value!r} is beside class_path. A class's options go under init_args.",
            )
    for child in children:
        _check_mappings(child, name, visited)


def without_secrets(settings: Any) -> Any:
    """`settings` with null for every string whose name says that it is a credential."""
    if isinstance(settings, list):
        return [without_secrets(each) for each in settings]
    if isinstance(settings, dict):
        return {
            name: None if isinstance(value, str) and _SECRET.search(str(name)) else without_secrets(value)
            for name, value in settings.items()
        }
    return settings
