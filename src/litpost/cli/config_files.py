"""Mistakes in a config file that the parser would pass over or misreport."""

import argparse
from pathlib import Path

import yaml

from litpost.errors import UsageError, require


def check_config_files(arguments: list[str]) -> list[Path]:
    """Returns their paths."""
    paths = []
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("-c", "--config", action="append", nargs="?", default=[])
    for name in finder.parse_known_args(arguments)[0].config:
        if not name or "\n" in name or not Path(name).is_file():  # It may be the YAML itself.
            continue
        try:
            with Path(name).open(encoding="utf-8-sig") as file:
                root = yaml.compose(file, yaml.SafeLoader)
        except (yaml.YAMLError, UnicodeDecodeError) as error:
            raise UsageError(f"{name} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from error
        require(isinstance(root, yaml.MappingNode), f"{name} must hold the sections trainer, model and data.")
        _check_mappings(root, name, set())
        paths.append(Path(name))
    return paths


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
