"""Our parsers either read a mangled file or refuse it. `BILM_FUZZ_ROUNDS` makes the run longer."""

import os
import random

import pytest

from bilm_jax import load_config
from bilm_jax.analysis.senses import SenseReader
from bilm_jax.errors import BilmError
from bilm_jax.io.paths import bundled
from bilm_jax.tasks.readers.documents import DocumentReader
from bilm_jax.tasks.readers.propositions import PropositionReader
from bilm_jax.tasks.readers.squad import QuestionReader
from bilm_jax.tasks.readers.tables import ClassifyReader, PairReader
from bilm_jax.tasks.readers.tagged import TagReader
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.sources import file_source
from bilm_jax.text.tokenizers import Tokenizer
from bilm_jax.text.vocabulary import read_word_list
from tests import tiny

INPUTS = tiny.FIXTURES / "inputs"
PIECES = [
    *(bytes([c]) for c in b"\t\n\r ,;|\"'#{}[]:-&*!%?01\0\xff"),
    *b"text label tag null 1e999 .nan !!int !!bool !!timestamp !!set <<: \\ud800 base:".split(),
    *("²".encode(), "\u2028".encode(), "İ".encode(), b"9" * 5000, b"\n\n", b'""'),
]


def mangled(rng, content):
    for _ in range(rng.randint(1, 4)):
        at, other = rng.randint(0, len(content)), rng.randint(0, len(content))
        new = rng.choice([b"", rng.choice(PIECES), rng.choice(PIECES), content[other : other + 20]])
        content = content[:at] + new + content[at + rng.choice([0, 0, 1, 5, 1000]) :]
    return content


def labelled(path, rng):
    text, label = (rng.choice([None, None, None, "1", "2", "3", "label"]) for _ in range(2))
    options = ReadOptions(skip_bad_rows=rng.random() < 0.3)
    reader = rng.choice([ClassifyReader, TagReader, PairReader])(Tokenizer(), options, text, label)
    _, reader = reader.read_training([file_source(path, options)])
    return reader.read(path), list(reader.read_inputs(path))


def any_task(path, rng):
    kind = rng.choice([TagReader, PairReader, QuestionReader, PropositionReader, DocumentReader])
    reader = kind(options=ReadOptions(skip_bad_rows=rng.random() < 0.5))
    return list(rng.choice([reader.read, reader.read_inputs])(path))


def records(path, rng):
    return list(file_source(path, ReadOptions(text_field=rng.choice(["text", "2"]))).read())


PARSERS = {
    "labelled": (labelled, [*INPUTS.glob("labelled/*"), *INPUTS.glob("tokens/*")]),
    "tasks": (any_task, [*INPUTS.glob("misread/*.*"), *INPUTS.glob("reported/*")]),
    "senses": (lambda path, rng: SenseReader().read(path), [tiny.FIXTURES / "senses.tsv"]),
    "records": (
        records,
        [*INPUTS.glob("text.*"), *INPUTS.glob("misread/*.*"), *INPUTS.glob("[lt]*/*")],
    ),
    "vocabulary": (lambda path, rng: read_word_list(path), [*INPUTS.rglob("vocab-*")]),
    "config": (
        lambda path, rng: load_config(path),
        [*bundled("configs").glob("*"), tiny.FIXTURES / "format-1/hdf5/options.json"],
    ),
}


@pytest.mark.parametrize("name", PARSERS)
def test_no_mangled_file_gives_a_traceback(name, tmp_path):
    (parse, samples), rng, outcomes = PARSERS[name], random.Random(0), set()
    for _ in range(int(os.environ.get("BILM_FUZZ_ROUNDS", 200))):
        sample = rng.choice(sorted(samples))
        (path := tmp_path / sample.name).write_bytes(mangled(rng, sample.read_bytes()))
        try:
            parse(path, rng)
            outcomes.add("read")
        except BilmError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
