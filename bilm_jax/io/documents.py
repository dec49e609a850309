"""Small JSON and YAML documents, parsed within limits that keep absurd ones cheap to refuse."""

import json
from collections import Counter
from typing import Any

import yaml

MAX_DEPTH, MAX_YAML_VALUES = 20, 2_000
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"


def parse_json(text: str | bytes) -> Any:
    """Raises `JSONDecodeError` for what is not JSON, and another `ValueError` for a repeated key or
    too deep a nesting."""
    try:
        level = [content := json.loads(text, object_pairs_hook=_unique)]
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    for _ in range(MAX_DEPTH + 1):
        lists = ([*x.values()] if isinstance(x, dict) else x for x in level)
        level = [x for inner in lists if isinstance(inner, list) for x in inner]
    if level:
        raise ValueError(_TOO_DEEP)
    return content


def parse_yaml(text: str | bytes) -> Any:
    """Raises `ValueError` for anything wrong."""
    try:
        _check_size(text)
        return yaml.load(text, _Loader)
    # PyYAML lets the last three through for a value that does not suit its tag.
    except (yaml.YAMLError, ArithmeticError, AttributeError, LookupError) as error:
        raise ValueError(str(error)) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError(f"'{Counter(key for key, _ in pairs).most_common(1)[0][0]}' stands twice")
    return mapping


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if isinstance(node, yaml.MappingNode):
            _unique([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _check_size(text: str | bytes) -> None:
    """Counts values as if every alias were written out, before anything is built."""
    values, sizes, open_at = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_at.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_at.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor in dict(open_at):
                raise ValueError(f"the alias *{event.anchor} refers to itself")
            values += sizes.get(event.anchor, 0)
        values += isinstance(event, yaml.NodeEvent)
        if len(open_at) > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if values > MAX_YAML_VALUES:
            raise ValueError(f"with its aliases, it has more than {MAX_YAML_VALUES:,} values")
