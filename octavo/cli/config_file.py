"""Reads the YAML file of --config, whose keys are flags without their dashes."""

from pathlib import Path
from typing import Any

import yaml

from octavo_core.errors import StartupError


def read_config(path: str) -> list[tuple[str, Any]]:
    """Each key with its value: text, a list of texts, a mapping, or None if it has none."""
    try:
        with Path(path).expanduser().open("rb") as file:
            loader = yaml.SafeLoader(file)
            root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"--config {path} must hold lines such as `max-model-len: 4096`.")
        loader.flatten_mapping(root)
        return [(str(key.value), _value(loader, node)) for key, node in root.value]
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise StartupError(f"--config {path} cannot be read: {error}") from None
    except (LookupError, AttributeError, TypeError):  # from the loader's constructors
        raise StartupError(f"--config {path} has a value that does not fit its !! tag.") from None


def _value(loader: Any, node: Any) -> Any:
    """A scalar stays as it was typed. YAML would read the key 0123 as 83, and `off` as false."""
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item) for item in node.value]
    value = loader.construct_object(node, deep=True)
    return value if value is None or isinstance(node, yaml.MappingNode) else node.value
