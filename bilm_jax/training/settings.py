"""From the arguments of `train` to the run's one config, with every check that needs no JAX."""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, cast

from bilm_jax.config.keys import (
    LENGTHS,
    Settings,
    changes,
    frozen_differences,
    override,
    settings_of,
)
from bilm_jax.config.loading import (
    ConfigSource,
    Overrides,
    inherited_keys,
    load_config,
    parse_overrides,
    preset_names,
    source_name,
)
from bilm_jax.config.schema import Config
from bilm_jax.corpus.store import read_corpus_manifest
from bilm_jax.errors import BilmError
from bilm_jax.formats.stored_model import CorpusRecord, CorpusSizes, StoredModel
from bilm_jax.io.paths import PathLike, absolute, locate
from bilm_jax.runs.run import Mixed, Run, RunRecord
from bilm_jax.training.branching import branch_record, check_vocabulary, read_parent

_MOST_SOFTMAX_ONLY_STEPS = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainArguments:
    """What the user has asked for. `train` describes each of these."""

    config: ConfigSource | None
    data: PathLike
    out: PathLike
    overrides: Overrides = ()
    init_from: PathLike | None = None
    branch_from: PathLike | None = None
    step: int | str | None = None
    mix: Mapping[Any, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.init_from and self.branch_from:
            raise BilmError("Give --init-from or --branch-from, not both.")
        if self.step is not None and not self.branch_from:
            raise BilmError("--step chooses the checkpoint of --branch-from, which is missing.")
        if self.config is None and not self.branch_from:
            raise BilmError("Name a config: a preset or a file. Only a branch needs none.")


def wanted_record(arguments: TrainArguments) -> RunRecord:
    """Reads the user's settings, and checks them against the corpora's manifests and the run.

    A run with no checkpoint has nothing to lose, so the arguments replace whatever it recorded.
    """
    run, given = Run(arguments.out), parse_overrides(arguments.overrides)
    run.refuse_other_content()
    if run.exists() and run.steps():
        stored = run.read()
        record = _changed(stored, arguments, _edits(stored, arguments.config))
        record = replace(record, config=_fill_in(record.config, settings_of(stored.config)))
        _refuse_changes(run, stored, record, arguments)
    elif arguments.branch_from:
        parent, stored = Run(arguments.branch_from), read_parent(arguments.branch_from)
        if edits := _edits(stored, arguments.config):
            log.warning(
                f"A branch takes its parent's settings, so {source_name(arguments.config)} "
                f"does not change {', '.join(edits)}. Use --set for that."
            )
        record = branch_record(
            parent, arguments.step, stored, _changed(stored, arguments, {}), given
        )
        record = replace(record, init_from=None, trained_start=True)
        if record.corpus["fingerprint"] != stored.corpus["fingerprint"]:
            check_vocabulary(parent, arguments.data)
    else:
        start = os.fspath(arguments.init_from) if arguments.init_from else None
        blank = RunRecord(load_config(arguments.config or ""), "", _corpus(arguments.data), start)
        record = _changed(blank, arguments, {})
        if record.config.inherit_model and not start:
            raise BilmError(
                f"{record.config_source} takes its architecture from a model. "
                "Pass --init-from MODEL."
            )
    check_negatives(record.config, record.corpus["report"]["vocabulary"])
    _check_decay(record.config, record.course.total_steps)
    return record


def settle(config: Config, length: int, start: StoredModel | None = None) -> Config:
    """Decides the settings that depend on the run's length in steps or on the `--init-from` model.
    The run stores the result, and nothing changes it afterwards."""
    decay = length - config.optimizer.decay_start if config.optimizer.decay_to < 1 else None
    choices: Settings = {"optimizer.decay_steps": decay}
    if start is None:
        return _fill_in(config, choices)
    frozen = 0 if start.read_softmax else min(_MOST_SOFTMAX_ONLY_STEPS, -(-length // 5))
    theirs = settings_of(config.model_copy(update={"model": start.config}))
    config = _fill_in(config, theirs | choices | {"train.softmax_only_steps": frozen})
    with_their_model = config.model_copy(update={"model": start.config})
    if differences := frozen_differences(with_their_model, config, "the model"):
        raise BilmError(
            f"{start.name} has another architecture: {'; '.join(differences)}. Use the preset "
            "`adapt`, or --set inherit_model=true, to take it from the model."
        )
    return config


def check_negatives(config: Config, words: int) -> None:
    if (negatives := config.softmax.negatives or 0) > words:
        raise BilmError(
            f"softmax.negatives is {negatives:,}, more than the {words:,} words of the vocabulary. "
            "Lower it, or use the full softmax with --set softmax.negatives=null."
        )


def check_devices(config: Config, devices: int) -> None:
    if (batch := config.train.global_batch) % devices:
        raise BilmError(
            f"train.global_batch is {batch}, which does not divide over {devices} devices. Use a "
            f"multiple of {devices}, such as {-(-batch // devices) * devices}, or other devices."
        )
    if (rows := batch // devices) % (parts := config.cluster.microbatches):
        raise BilmError(
            f"cluster.microbatches is {parts}, which does not divide the {rows} rows of each of "
            f"{devices} devices. Choose a divisor of {rows}."
        )


def _edits(stored: RunRecord, source: ConfigSource | None) -> Settings:
    """The settings that the user has changed in the config's source since the run last read it."""
    name = source_name(source)
    if source is None or (name == stored.config_source and name in preset_names()):
        return {}  # a preset changes with the release, and not by the user's wish
    now = load_config(source)
    if name == stored.config_source:
        now = _with_stored_recipe(now, stored.source_config or stored.config, source)
    if stored.source_config:
        return changes(stored.source_config, now)
    # A run of format 1 does not say which of its settings came from `--set`. So it takes all of the
    # source, except what would end it early or delete its checkpoints.
    now = _fill_in(now, settings_of(stored.config))
    edits, lengths = changes(stored.config, now), (replace(stored, config=now), stored)
    harmful = [*LENGTHS] if lengths[0].course.total_steps < lengths[1].course.total_steps else []
    harmful += ["checkpoint.keep"] * (now.checkpoint.keep < stored.config.checkpoint.keep)
    if kept := [key for key in harmful if key in edits]:
        log.warning(f"The run keeps its {' and '.join(kept)}. To lower one, use --set.")
    return {key: value for key, value in edits.items() if key not in harmful}


def _with_stored_recipe(now: Config, before: Config, source: ConfigSource) -> Config:
    """The recipe that a file takes from its `base` preset changes with the release too."""
    inherited, old = inherited_keys(source), settings_of(before)
    recipe = (key for key in changes(before, now) if key.startswith(("optimizer.", "softmax.")))
    kept = {key: old[key] for key in recipe if key in inherited and key != "optimizer.decay_steps"}
    if kept:
        log.warning(f"The run keeps its {', '.join(kept)}, whatever the base preset now says.")
    return override(now, kept, source_name(source))


def _changed(stored: RunRecord, arguments: TrainArguments, edits: Settings) -> RunRecord:
    """Lays the user's edits, overrides and corpora over a record. All else stays as it is."""
    name = source_name(arguments.config)
    config = load_config(override(stored.config, edits, name), arguments.overrides)
    record = replace(stored, config=config, corpus=_corpus(arguments.data))
    if arguments.config is not None:
        record = replace(record, config_source=name, source_config=load_config(arguments.config))
    mix = {x.corpus["fingerprint"]: x for x in stored.mix}
    mix.pop(record.corpus["fingerprint"], None)  # a branch may make it the main corpus
    for path, weight in arguments.mix.items():
        if (corpus := _corpus(path))["fingerprint"] == record.corpus["fingerprint"]:
            raise BilmError(f"--mix {path} is the corpus of --data, which gets the rest anyway.")
        if not 0 <= weight < 1:
            raise BilmError(f"--mix {path}={weight}: the weight must be at least 0, and under 1.")
        mix[corpus["fingerprint"]] = Mixed(absolute(path), corpus, float(weight))
    if (total := sum(x.weight for x in mix.values())) >= 1:
        raise BilmError(f"The weights of --mix add up to {total:g}, which leaves none for --data.")
    if len({x.corpus["name"] for x in mix.values()}) < len(mix):
        raise BilmError(
            "Two corpora of --mix have the same folder name, which labels their results."
        )
    return replace(record, mix=list(mix.values()))


def _corpus(path: PathLike) -> CorpusRecord:
    manifest, name = read_corpus_manifest(path), locate(path).name
    report = cast(CorpusSizes, asdict(manifest["report"]))
    return CorpusRecord(name=name, fingerprint=manifest["fingerprint"], report=report)


def _fill_in(config: Config, choices: Settings) -> Config:
    """Takes from `choices` only the settings that `config` leaves open."""
    own = settings_of(config)
    keys = [k for k in ("train.softmax_only_steps", "optimizer.decay_steps") if own[k] is None]
    keys += [k for k in own if k.startswith("model.") and config.inherit_model]
    return override(config, {k: choices[k] for k in keys if k in choices}, "the run")


def _check_decay(config: Config, length: int) -> None:
    optimizer = config.optimizer
    if optimizer.decay_to < 1 and not optimizer.decay_steps and optimizer.decay_start >= length:
        raise BilmError(
            f"optimizer.decay_start is {optimizer.decay_start:,}, "
            f"but the run ends at step {length:,}."
        )


def _refuse_changes(
    run: Run, stored: RunRecord, wanted: RunRecord, arguments: TrainArguments
) -> None:
    differences = frozen_differences(stored.config, wanted.config, "the run")
    if stored.corpus["fingerprint"] != wanted.corpus["fingerprint"]:
        now, then = (f"{r.corpus['name']} ({r.corpus['fingerprint']})" for r in (wanted, stored))
        differences.append(f"the corpus is {now}, but the run has {then}")
    mixes = [
        {x.corpus["fingerprint"]: x.weight for x in r.mix if x.weight} for r in (wanted, stored)
    ]
    if mixes[0] != mixes[1]:
        mixed = ", ".join(f"{x.location}={x.weight:g}" for x in stored.mix) or "none"
        differences.append(f"--mix has other weights than the run, which has {mixed}")
    if arguments.init_from and os.fspath(arguments.init_from) != stored.init_from:
        differences.append(
            f"--init-from is {arguments.init_from}, but the run has {stored.init_from}"
        )
    if arguments.branch_from:
        parent = stored.parent
        same_step = parent and str(arguments.step) in ("None", "best", str(parent.step))
        if (
            not parent
            or not same_step
            or locate(parent.run).name != locate(arguments.branch_from).name
        ):
            began = f"step {parent.step} of {parent.run}" if parent else "no other run"
            differences.append(
                f"--branch-from names another start than the run's, which is {began}"
            )
    if differences:
        raise BilmError(
            f"Cannot resume {run.path}: {'; '.join(differences)}. To go on with other settings, "
            f"choose a new --out. Pass --branch-from {run.path} to take its whole state, or "
            f"--init-from {run.path} to take its weights."
        )
