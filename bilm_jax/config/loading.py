"""From a preset's name or a file, and `--set` pairs, to a validated `Config`."""

import contextlib
import difflib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from bilm_jax.config.bilm_tf import from_options, is_options
from bilm_jax.config.keys import Settings, flatten, override, settings_of
from bilm_jax.config.schema import Config
from bilm_jax.errors import BilmError
from bilm_jax.io.documents import parse_json, parse_yaml
from bilm_jax.io.paths import PathLike, bundled, locate
from bilm_jax.io.placeholders import refuse_placeholder

MAX_CONFIG_BYTES = 100_000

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
    """Of two values for one setting the later wins, as it does in `dict | dict`."""
    settings: Settings = {}
    if isinstance(overrides, Mapping):
        for key, given in overrides.items():
            settings |= flatten({key: given})
        return settings
    for assignment in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, value = assignment.partition("=")
        if not equals or not value.strip():
            raise BilmError(f"--set {assignment}: write KEY=VALUE, as in train.steps=1000.")
        settings |= flatten({key.strip(): _parse(value, f"--set {assignment}")})
    return settings


def inherited_keys(source: ConfigSource) -> set[str]:
    """The settings that a file leaves to its `base` preset."""
    if (
        isinstance(source, Config)
        or _is_inline(name := os.fspath(source))
        or name in preset_names()
    ):
        return set()
    own = flatten(read_mapping(name))
    return settings_of(Config()).keys() - own.keys() if "base" in own else set()


def source_name(source: ConfigSource | None) -> str:
    if source is None or isinstance(source, Config):
        return "Python"
    return "the inline config" if _is_inline(name := os.fspath(source)) else name


def read_mapping(path: PathLike) -> dict[str, Any]:
    """A YAML or JSON file that holds keys and values."""
    with locate(path).open("rb") as file:
        refuse_placeholder(text := file.read(MAX_CONFIG_BYTES + 1), path)
    if not isinstance(content := _parse(text, str(path)), dict):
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


def _parse(text: str | bytes, origin: str) -> object:
    if len(text) > MAX_CONFIG_BYTES:
        raise BilmError(
            f"{origin[:200]} is over the limit of {MAX_CONFIG_BYTES:,} bytes for settings."
        )
    try:
        with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError):
            return parse_json(text)  # JSON indented with tabs is not valid YAML
        return parse_yaml(text)
    except ValueError as error:
        raise BilmError(f"{origin[:200]} is not valid YAML or JSON: {error}") from None
