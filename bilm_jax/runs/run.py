"""A run's folder: what it records about itself, read without JAX."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from bilm_jax.config.keys import flatten, override
from bilm_jax.config.schema import Config
from bilm_jax.corpus.course import Course, Origin, Share
from bilm_jax.errors import BilmError
from bilm_jax.formats.stored_model import Ancestor, CorpusRecord
from bilm_jax.io.manifests import read_manifest, write_manifest
from bilm_jax.io.paths import (
    PathLike,
    exists,
    is_remote,
    list_folder,
    locate,
    read_file,
    replace_file,
)
from bilm_jax.text.tokenizers import Tokenizer
from bilm_jax.text.vocabulary import Vocabulary

Record = dict[str, Any]
"""One line of `metrics.jsonl`. Its values are numbers, or None where one was not finite."""

MANIFEST = "run.json"
COMMIT_FILE = "commit_success.txt"
# What a folder that is not yet a run may hold: what a launcher or a killed job left there, and the
# user's own logs, configs and scripts.
_FORERUNNER = re.compile(
    r"^(\.|status\.json|launch)|(^|[._-])logs?($|[._-])|\.(out|err|ya?ml|sh|sbatch)$", re.IGNORECASE
)


@dataclass(frozen=True)
class Mixed:
    """A corpus that is mixed with the main one. At a weight of 0 it is only evaluated."""

    location: str
    corpus: CorpusRecord
    weight: float


@dataclass(frozen=True)
class Parent:
    run: str
    step: int
    learning_rates: list[float]
    """The parent's peak rates, of the dense weights and of the softmax."""


@dataclass(frozen=True)
class RunRecord:
    config: Config
    config_source: str
    corpus: CorpusRecord
    init_from: str | None = None
    source_config: Config | None = None
    """What the preset or file said, without `--set`. The user's later edits show against it."""
    mix: Sequence[Mixed] = ()
    parent: Parent | None = None
    lineage: Sequence[Ancestor] = ()
    origin: Origin = field(default_factory=Origin)
    trained_start: bool = True
    """Whether its models start from a state that training reached. Those of format 1 use zeros."""

    @cached_property
    def course(self) -> Course:
        def share(corpus: CorpusRecord, weight: float) -> Share:
            targets = corpus["report"]["words"] + corpus["report"]["sentences"]
            return Share(corpus["name"], corpus["fingerprint"], targets, weight)

        main = share(self.corpus, 1 - sum(x.weight for x in self.mix))
        shares = [main, *(share(x.corpus, x.weight) for x in self.mix)]
        return Course(self.config.train, shares, self.origin)


class Run:
    def __init__(self, path: PathLike) -> None:
        self.path = locate(path)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.status = self.path / "status.json"

    def exists(self) -> bool:
        return exists(self.path / MANIFEST)

    def refuse_other_content(self) -> None:
        if not exists(self.path) or self.exists():
            return
        names = [path.name for path in list_folder(self.path)] if self.path.is_dir() else ["file"]
        if not all(map(_FORERUNNER.search, names)) and not self.exists():
            raise BilmError(f"{self.path} already exists and is not a run. Choose another --out.")

    def read(self) -> RunRecord:
        """A run of format 1 lacks the keys that have defaults here."""
        manifest = read_manifest(self.path / MANIFEST, "run")

        def config(key: str) -> Config:
            return override(Config(), flatten(manifest[key]), str(self.path / MANIFEST))

        return RunRecord(
            config=config("config"),
            config_source=manifest["config_source"],
            corpus=manifest["corpus"],
            init_from=manifest["init_from"],
            source_config=config("source_config") if manifest.get("source_config") else None,
            mix=[Mixed(**entry) for entry in manifest.get("mix", ())],
            parent=Parent(**manifest["parent"]) if manifest.get("parent") else None,
            lineage=manifest.get("lineage", []),
            origin=Origin(**manifest.get("origin", {})),
            trained_start=manifest.get("trained_start", False),
        )

    def write(self, record: RunRecord, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        content = {
            key: value.model_dump(mode="json") if isinstance(value, Config) else value
            for key, value in asdict(record).items()
        }
        if not self.steps() or self.read() != record:
            write_manifest(self.path / MANIFEST, "run", content | {"tokenizer": tokenizer.entry})
        if not self.steps():
            tokenizer.save(self.path)
            vocabulary.save(self.path)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.path, read_manifest(self.path / MANIFEST, "run")["tokenizer"])

    def steps(self) -> list[int]:
        """The steps that have a finished checkpoint, in order."""
        return sorted(
            int(path.name)
            for path in list_folder(self.checkpoints)
            if path.name.isdecimal() and (not is_remote(path) or exists(path / COMMIT_FILE))
        )

    def read_metrics(self) -> list[Record]:
        """Leaves out a line that a kill cut short."""
        records = []
        for line in read_file(self.metrics).splitlines() if exists(self.metrics) else ():
            try:
                records.append(json.loads(line))
            except ValueError:
                continue
        return records

    def write_metrics(self, records: list[Record]) -> None:
        content = "".join(json.dumps(record) + "\n" for record in records).encode()
        if not exists(self.metrics) or read_file(self.metrics) != content:
            replace_file(self.metrics, content)

    def choose_step(self, wanted: int | str | None) -> int:
        steps = self.steps()
        if not steps:
            raise BilmError(f"{self.path} has no checkpoint yet. Train it further first.")
        if wanted is None:
            return steps[-1]
        if wanted == "best":
            if (best := best_step(perplexities(self.read_metrics()), steps)) is None:
                raise BilmError(f"No checkpoint of {self.path} was evaluated, so none is the best.")
            return best
        if str(wanted) not in map(str, steps):
            raise BilmError(
                f"{self.path} has no checkpoint for step {wanted}. "
                f"Choose from {', '.join(map(str, steps))}, or 'best'."
            )
        return int(wanted)


def perplexities(records: list[Record]) -> dict[int, float]:
    """Held-out perplexity by step. One that was not finite is stored as null."""
    evaluations = (record for record in records if "heldout_perplexity" in record)
    return {r["step"]: r["heldout_perplexity"] or float("inf") for r in evaluations}


def best_step(by_step: dict[int, float], steps: list[int]) -> int | None:
    return min((step for step in steps if step in by_step), key=by_step.__getitem__, default=None)
