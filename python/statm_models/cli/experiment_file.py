"""The YAML file that stands for the arguments of `statm train`."""

import os
from pathlib import Path
from typing import Any

import yaml

from statm_models.util.files import existing

_MAX_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """Refuses aliases, with which a small file can stand for a huge one, and a name that is there twice."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it has an alias; write the value out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            names = [key.value for key, _ in node.value]
            raise yaml.YAMLError(f"{max(names, key=names.count)} is given twice")
        return mapping


def _as_meant(value: object) -> object:
    """As on a command line, where None is null and the shell expands a leading ~."""
    if not isinstance(value, str):
        return value
    return None if value == "None" else os.path.expanduser(value)


def read_experiment(path: Path) -> dict[str, Any]:
    """The file's values by name, spelled as in Python. No code in it is run."""
    with existing(path).open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ValueError(f"{path}: is over 1 MiB, so it is no file of settings")
    try:
        values = yaml.load(content, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: cannot be read as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path}: must hold lines of NAME: VALUE")
    named = {str(name).replace("-", "_"): _as_meant(value) for name, value in values.items()}
    if len(named) < len(values):
        raise ValueError(f"{path}: gives a name twice, once with - and once with _")
    return named | {"capacity": None} if named.get("capacity") == "all" else named
