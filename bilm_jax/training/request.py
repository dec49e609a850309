"""From a `train` command to the run that it means, with every check that needs no JAX."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bilm_jax.config.keys import frozen_differences, override, settings_of
from bilm_jax.config.loading import apply_assignments, load_config, preset_names
from bilm_jax.config.schema import Config, ModelConfig
from bilm_jax.corpus.rows import Rows
from bilm_jax.corpus.store import Corpus, open_corpus, read_corpus_manifest
from bilm_jax.errors import BilmError
from bilm_jax.locations import PathLike, locate
from bilm_jax.storage.run import Run, RunRecord

_MOST_WARM_UP_STEPS = 1000
_LEFT_OPEN = ("train.softmax_only_steps", "optimizer.decay_steps")


@dataclass(frozen=True)
class Request:
    run: Run
    record: RunRecord
    corpus: Corpus
    rows: Rows


def resolve(
    source: str, data: PathLike, out: PathLike, assignments: Sequence[str], init_from: str | None
) -> Request:
    record = wanted_record(source, data, run := Run(out), assignments, init_from)
    corpus = open_corpus(data)
    rows = Rows(corpus.train, record.config.train, record.config.seed)
    config = with_decay_length(record.config, rows.steps_per_epoch)
    return Request(run, replace(record, config=config), corpus, rows)


def wanted_record(
    source: str, data: PathLike, run: Run, assignments: Sequence[str], init_from: str | None
) -> RunRecord:
    """What the run would record about itself. Of the corpus, this reads only the manifest."""
    run.refuse_other_content()
    stored = run.read() if run.exists() else None
    if stored and stored.config_source == source and source in preset_names():
        config = apply_assignments(stored.config, assignments)  # the preset may have changed since
    else:
        config = load_config(source, assignments)
    manifest = read_corpus_manifest(data)
    corpus = {"name": locate(data).name} | {key: manifest[key] for key in ("fingerprint", "report")}
    record = RunRecord(config, source, corpus, init_from)
    if stored:
        record = _with_choices_of(stored.config, record)
        _refuse_changes(run, stored, record)
        record = replace(stored, config=record.config)
    if config.inherit_model and not record.init_from:
        raise BilmError(f"{source} takes its architecture from a model. Pass --init-from MODEL.")
    check_negatives(config, manifest["report"]["vocabulary"])
    return record


def with_decay_length(config: Config, steps_per_epoch: int) -> Config:
    """A decay of no stated length takes the whole of the run as it is first made."""
    if config.optimizer.decay_to == 1 or config.optimizer.decay_steps:
        return config
    length = config.train.total_steps(steps_per_epoch)
    return override(config, {"optimizer.decay_steps": length}, "the run")


def with_model(request: Request, name: str, model: ModelConfig, has_softmax: bool) -> Request:
    """Settles what a new run leaves to its `--init-from` model."""
    config = request.record.config
    length = config.train.total_steps(request.rows.steps_per_epoch)
    warm_up = 0 if has_softmax else min(_MOST_WARM_UP_STEPS, -(-length // 5))
    train = config.train.model_copy(update={"softmax_only_steps": warm_up})
    choices = config.model_copy(update={"model": model, "train": train})
    record = _with_choices_of(choices, request.record)
    theirs = record.config.model_copy(update={"model": model})
    if differences := frozen_differences(theirs, record.config, "the model"):
        raise BilmError(
            f"{name} has another architecture: {'; '.join(differences)}. Use the preset `adapt`, "
            "or --set inherit_model=true, to take it from the model."
        )
    return replace(request, record=record)


def _with_choices_of(other: Config, record: RunRecord) -> RunRecord:
    """Fills in the settings that `record` leaves open."""
    config = record.config
    if config.inherit_model:
        config = config.model_copy(update={"model": other.model})
    own, theirs = settings_of(config), settings_of(other)
    choices = {key: theirs[key] for key in _LEFT_OPEN if own[key] is None}
    return replace(record, config=override(config, choices, "the run"))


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
