"""From a `train` command to the run that it means, with every check that needs no JAX."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from bilm_jax.config.keys import frozen_differences
from bilm_jax.config.loading import apply_assignments, load_config, preset_names
from bilm_jax.config.schema import Config
from bilm_jax.corpus.rows import Rows
from bilm_jax.corpus.store import Corpus, open_corpus
from bilm_jax.errors import BilmError
from bilm_jax.locations import PathLike
from bilm_jax.storage.run import Run, RunRecord


@dataclass(frozen=True)
class Request:
    run: Run
    record: RunRecord
    corpus: Corpus
    rows: Rows


def resolve(source: str, data: PathLike, out: PathLike, assignments: Sequence[str]) -> Request:
    run = Run(out)
    run.refuse_other_content()
    stored = run.read() if run.exists() else None
    if stored and stored.config_source == source and source in preset_names():
        config = apply_assignments(stored.config, assignments)  # the preset may have changed since
    else:
        config = load_config(source, assignments)
    corpus = open_corpus(data)
    facts = {
        "name": PurePath(corpus.location).name,
        "fingerprint": corpus.fingerprint,
        "report": corpus.report,
    }
    record = RunRecord(config, source, facts)
    if stored:
        _refuse_changes(run, stored, record)
        record = replace(stored, config=config)
    check_negatives(config, len(corpus.vocabulary))
    return Request(run, record, corpus, Rows(corpus.train, config.train, config.seed))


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


def _refuse_changes(run: Run, stored: RunRecord, wanted: RunRecord) -> None:
    differences = frozen_differences(stored.config, wanted.config)
    if stored.corpus["fingerprint"] != wanted.corpus["fingerprint"]:
        now, then = (f"{r.corpus['name']} ({r.corpus['fingerprint']})" for r in (wanted, stored))
        differences.append(f"the corpus is {now}, but the run has {then}")
    if differences:
        raise BilmError(
            f"Cannot resume {run.path}: {'; '.join(differences)}. To go on from its weights "
            f"with other settings, choose a new --out and pass --init-from {run.path}."
        )
