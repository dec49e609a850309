"""From the arguments of `train` to the run's one config, with every check that needs no JAX."""

import os
from dataclasses import replace

from bilm_jax.config.keys import Settings, frozen_differences, override, settings_of
from bilm_jax.config.loading import ConfigSource, Overrides, load_config, preset_names
from bilm_jax.config.schema import Config
from bilm_jax.corpus.store import read_corpus_manifest
from bilm_jax.errors import BilmError
from bilm_jax.formats.stored_model import CorpusRecord, StoredModel
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.runs.run import Run, RunRecord

_MOST_SOFTMAX_ONLY_STEPS = 1000


def wanted_record(
    source: ConfigSource, overrides: Overrides, data: PathLike, run: Run, init_from: str | None
) -> RunRecord:
    """Reads the user's settings, and checks them against the corpus's manifest and the run."""
    run.refuse_other_content()
    stored = run.read() if run.exists() else None
    name = "Python" if isinstance(source, Config) else os.fspath(source)
    if stored and stored.config_source == name and name in preset_names():
        source = stored.config  # the preset may have changed since the run began
    config, manifest = load_config(source, overrides), read_corpus_manifest(data)
    corpus = CorpusRecord(
        name=locate(data).name, fingerprint=manifest["fingerprint"], report=manifest["report"]
    )
    record = RunRecord(config, name, corpus, init_from)
    if stored:
        record = replace(record, config=_fill_in(config, settings_of(stored.config)))
        _refuse_changes(run, stored, record)
        record = replace(stored, config=record.config)
    if config.inherit_model and not record.init_from:
        raise BilmError(f"{name} takes its architecture from a model. Pass --init-from MODEL.")
    check_negatives(config, manifest["report"]["vocabulary"])
    return record


def settle(config: Config, steps_per_epoch: int, start: StoredModel | None = None) -> Config:
    """Decides the settings that depend on the corpus or on the `--init-from` model. The run stores
    the result, and nothing changes it afterwards."""
    length = config.train.total_steps(steps_per_epoch)
    choices: Settings = {"optimizer.decay_steps": length if config.optimizer.decay_to < 1 else None}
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


def _fill_in(config: Config, choices: Settings) -> Config:
    """Takes from `choices` only the settings that `config` leaves open."""
    own = settings_of(config)
    keys = [k for k in ("train.softmax_only_steps", "optimizer.decay_steps") if own[k] is None]
    keys += [k for k in own if k.startswith("model.") and config.inherit_model]
    return override(config, {k: choices[k] for k in keys if k in choices}, "the run")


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


def _refuse_changes(run: Run, stored: RunRecord, wanted: RunRecord) -> None:
    differences = frozen_differences(stored.config, wanted.config, "the run")
    if stored.corpus["fingerprint"] != wanted.corpus["fingerprint"]:
        now, then = (f"{r.corpus['name']} ({r.corpus['fingerprint']})" for r in (wanted, stored))
        differences.append(f"the corpus is {now}, but the run has {then}")
    if wanted.init_from not in (None, stored.init_from):
        differences.append(f"--init-from is {wanted.init_from}, but the run has {stored.init_from}")
    if differences:
        raise BilmError(
            f"Cannot resume {run.path}: {'; '.join(differences)}. To go on from its weights "
            f"with other settings, choose a new --out and pass --init-from {run.path}."
        )
