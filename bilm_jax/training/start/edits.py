"""Telling the user's edits of a config from the changes that a release makes to its presets."""

from dataclasses import replace

from bilm_jax.config.keys import LENGTHS, Settings, changes, override, settings_of
from bilm_jax.config.loading import ConfigSource, load_config, source_name, stated_keys
from bilm_jax.config.schema import Config
from bilm_jax.runs.record import UNKNOWN_PRESET, RunRecord
from bilm_jax.training.start import settings
from bilm_jax.training.start.arguments import Notices


def read_edits(
    stored: RunRecord, source: ConfigSource | None, notices: Notices
) -> tuple[RunRecord, Settings]:
    """Returns the record with `source` as its source, and the settings that the user has changed
    in that source since the run last read it. What the source is called plays no part."""
    if source is None:
        return stored, {}
    is_format_1 = stored.source_config is None  # it has no copy of what its source said
    before = stored.source_config or stored.config
    now = load_config(source)
    if is_format_1:
        now = settings.fill_in(now, settings_of(stored.config))
    if _builds_on_same_preset(stored, source):
        now = _without_preset_changes(stored, source, before, now, notices)

    edits = changes(before, now)
    if is_format_1:
        edits = _harmless(stored, edits, notices)
    return replace(settings.with_source(stored, source), source_config=now), edits


def _builds_on_same_preset(stored: RunRecord, source: ConfigSource) -> bool:
    preset, _ = stated_keys(source)
    if preset is None:
        return False
    if stored.preset == UNKNOWN_PRESET:
        # An older run does not say what its file built on, and is taken to have built on the same.
        return source_name(source) != preset
    return preset == stored.preset


def _without_preset_changes(
    stored: RunRecord, source: ConfigSource, before: Config, now: Config, notices: Notices
) -> Config:
    """A setting that differs, though the user has never set it, has changed in the preset."""
    preset, stated = stated_keys(source)
    users_keys = stated.union(stored.stated_keys)  # to take a setting out is an edit too
    if users_keys.intersection(LENGTHS):
        users_keys = users_keys.union(LENGTHS)
    old = settings_of(before)
    kept = {key: old[key] for key in changes(before, now) if key not in users_keys}
    if kept and source_name(source) != preset:
        notices.warnings.append(
            f"The run keeps its {', '.join(kept)}, whatever the preset {preset} now says."
        )
    return override(now, kept, "the run")


def _harmless(stored: RunRecord, edits: Settings, notices: Notices) -> Settings:
    """A run of format 1 does not say which of its settings came from `--set`. So it takes all that
    its source says, except what would end it early or delete its checkpoints."""
    edited = replace(stored, config=override(stored.config, edits, "the config"))
    harmful: list[str] = []
    if edited.total_steps < stored.total_steps:
        harmful += [key for key in LENGTHS if key in edits]
    if edited.config.checkpoint.keep < stored.config.checkpoint.keep:
        harmful.append("checkpoint.keep")
    if harmful:
        notices.warnings.append(
            f"The run keeps its {' and '.join(harmful)}. To lower one, use --set."
        )
    return {key: value for key, value in edits.items() if key not in harmful}
