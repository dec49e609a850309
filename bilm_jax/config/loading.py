"""From a preset's name or a file, and `--set` pairs, to a validated `Config`."""

import difflib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from bilm_jax.config.bilm_tf import from_options, is_options
from bilm_jax.config.keys import Settings, flatten, override
from bilm_jax.config.schema import Config
from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike, bundled, locate

ConfigSource = Config | PathLike
Overrides = Mapping[str, object] | Sequence[str]


def preset_names() -> list[str]:
    return sorted(path.stem for path in bundled("configs").glob("*.yaml"))


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Reads and validates a run's settings.

    `source` is a preset's name, a YAML file, a bilm-tf `options.json` or another `Config`.
    `overrides` maps keys to values, or lists `KEY=VALUE` strings as `--set` takes them.

    >>> bilm_jax.load_config("mini", {"train.steps": 8}).train.steps
    8
    """
    config = source if isinstance(source, Config) else _read(os.fspath(source))
    origin = "overrides" if isinstance(overrides, Mapping) else "--set"
    return override(config, parse_overrides(overrides), origin)


def parse_overrides(overrides: Overrides) -> Settings:
    if isinstance(overrides, Mapping):
        return flatten(overrides)
    settings: Settings = {}
    for assignment in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, value = assignment.partition("=")
        if not equals or not value.strip():
            raise BilmError(f"--set {assignment}: write KEY=VALUE, as in train.steps=1000.")
        settings |= flatten({key.strip(): _parse(value, f"--set {assignment}")})
    return settings


def source_name(source: ConfigSource | None) -> str:
    if source is None or isinstance(source, Config):
        return "Python"
    return "the inline config" if _is_inline(name := os.fspath(source)) else name


def read_mapping(path: PathLike) -> dict[str, Any]:
    """A YAML or JSON file that holds keys and values."""
    content = _parse(locate(path).read_bytes(), str(path))
    if not isinstance(content, dict):
        raise BilmError(f"{path} should hold keys and their values, in YAML or JSON.")
    return content


def _is_inline(source: str) -> bool:
    """A launcher spells a config file out as JSON, for hosts that do not have it."""
    return source.startswith('{"') and source.endswith("}")


def _read(source: str) -> Config:
    if _is_inline(source):
        content = _parse(source, "The inline config")
        assert isinstance(content, dict)
        return override(Config(), flatten(content), "the inline config")
    presets = preset_names()
    path = bundled("configs") / f"{source}.yaml" if source in presets else locate(source)
    if not path.exists() or path.is_dir():
        nearest = difflib.get_close_matches(source, presets, 1)
        hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
        raise BilmError(f"{source} is neither a file nor a preset ({', '.join(presets)}).{hint}")
    content = read_mapping(path)
    if is_options(content):
        return from_options(content, source)
    base = content.pop("base", None)
    if base is not None and base not in presets:
        raise BilmError(f"{source}: base is {base!r}, but the presets are {', '.join(presets)}.")
    return override(_read(base) if base else Config(), flatten(content), source)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' stands twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse(text: str | bytes, origin: str) -> object:
    try:
        return json.loads(text)  # JSON indented with tabs is not valid YAML
    except ValueError:
        pass
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise BilmError(f"{origin} is not valid YAML or JSON: {error}") from None
