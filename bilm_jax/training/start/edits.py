"""Telling the user's edits of a config from the changes that a release makes to its presets."""

from dataclasses import replace

from bilm_jax.config.keys import LENGTHS, Settings, changes, override, settings_of
from bilm_jax.config.loading import ConfigSource, load_config, source_name, stated_keys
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
    preset, stated = stated_keys(source)
    before = stored.source_config or stored.config
    now = load_config(source)
    if stored.source_config is None:
        now = settings.fill_in(now, settings_of(stored.config))

    # An older run does not say what its file built on, and is taken to have built on the same.
    is_a_preset = source_name(source) == preset
    if preset and (
        preset == stored.preset or (stored.preset == UNKNOWN_PRESET and not is_a_preset)
    ):
        own = stated.union(stored.stated_keys)  # to take a setting out is an edit too
        if own.intersection(LENGTHS):
            own = own.union(LENGTHS)
        old = settings_of(before)
        kept = {key: old[key] for key in changes(before, now) if key not in own}
        now = override(now, kept, "the run")
        if kept and not is_a_preset:
            notices.warnings.append(
                f"The run keeps its {', '.join(kept)}, whatever the preset {preset} now says."
            )

    edits = changes(before, now)
    if stored.source_config is None:
        edits = _harmless(stored, edits, notices)
    return replace(settings.with_source(stored, source), source_config=now), edits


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
