"""The benchmark and TFDS, on small stand-ins with the real layout."""

import hashlib
import os
import shutil
import sys
import tarfile

import numpy as np
import pytest

from bilm_jax.corpus.store import open_corpus
from bilm_jax.text import benchmark
from tests import tiny

CLEAN = tiny.FIXTURES / "inputs/clean.txt"


@pytest.fixture
def lm1b(server, tmp_path, monkeypatch):
    """The unpacked folder. Its archive is on the server, and the recipe points there."""
    top, random = tmp_path / "1-billion-word", np.random.default_rng(0)
    train, heldout = (top / f"{x}-monolingual.tokenized.shuffled" for x in ("training", "heldout"))
    train.mkdir(parents=True)
    heldout.mkdir()
    for i in range(1, 100):
        (train / f"news.en-{i:05}-of-00100").write_text(
            f"the w{i // 3} {random.bytes(1500).hex()}\n"
        )
    for i in range(50):
        (heldout / f"news.en.heldout-{i:05}-of-00050").write_text("the " * (i + 1) + "\n")
    (heldout / "news.en-00000-of-00100").write_text("the union of the others\n")
    with tarfile.open(server.folder / "lm1b.tar.gz", "w:gz") as archive:
        archive.add(top, top.name)
    checksum = hashlib.sha256((server.folder / "lm1b.tar.gz").read_bytes()).hexdigest()
    recipe = benchmark.read_recipe() | {"url": f"{server.url}/lm1b.tar.gz", "sha256": checksum}
    monkeypatch.setattr(benchmark, "read_recipe", lambda: recipe)
    return top


def test_the_benchmark_is_downloaded_once_resuming_where_it_broke(bilm, lm1b, server, tmp_path):
    server.drop_after = 70_000
    result = bilm("prepare", "benchmark:lm1b", "--out", tmp_path / "a", "--json")
    assert [start for _, start in server.requests] == [0, 65536, 131072]
    # "the", the 32 words seen 3 times, and the markers; validation is shard 00001.
    assert [result.json[key] for key in ("sentences", "vocabulary", "heldout_words")] == [99, 36, 2]
    assert "not the benchmark's 793,471" in result.err
    for name, text in (("b", "benchmark:lm1b"), ("c", f"benchmark:lm1b={lm1b}")):
        bilm("prepare", text, "--out", tmp_path / name)
        assert open_corpus(tmp_path / name).fingerprint == open_corpus(tmp_path / "a").fingerprint
    assert len(server.requests) == 3


def test_both_test_sets_are_scored_and_no_shard_twice(bilm, lm1b, server, reference_export):
    result = bilm(
        "eval", reference_export, f"benchmark:lm1b={server.folder}/lm1b.tar.gz", "--json"
    ).json
    assert (result["targets"], result["all_heldout_shards"]["targets"]) == (2, 50 * 51 // 2 + 50)
    assert result["model"] == str(reference_export) and not server.requests


def test_a_wrong_archive_or_a_missing_shard_is_refused(bilm, lm1b, server, tmp_path):
    (server.folder / "lm1b.tar.gz").write_bytes(b"something else")
    for text in ("benchmark:lm1b", f"benchmark:lm1b={server.folder}/lm1b.tar.gz"):
        bilm("prepare", text, "--out", tmp_path / "corpus").refuses("checksum")
    next(lm1b.rglob("news.en-00042-*")).unlink()
    bilm("prepare", f"benchmark:lm1b={lm1b}", "--out", tmp_path / "corpus").refuses("news.en-00042")


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    import tensorflow_datasets

    monkeypatch.setattr(tensorflow_datasets.core.constants, "DATA_DIR", os.environ["TFDS_DATA_DIR"])
    return tensorflow_datasets


def test_tfds_prepares_lm1b_itself(bilm, lm1b, tfds, tmp_path):
    arguments = (
        "tfds:lm1b",
        "--heldout",
        "tfds:lm1b/test[:10%]",
        "--out",
        tmp_path / "corpus",
        "--json",
    )
    result = bilm("prepare", *arguments)
    assert result.code == 0, result.err
    assert (result.json["words"], result.json["heldout_sentences"]) == (297, 5)
    assert "tensorflow" not in sys.modules
    bilm("prepare", "tfds:lm1b/dev", "--out", tmp_path / "x").refuses("no split 'dev'", "train")
    bilm("prepare", "tfds:no_such_thing", "--out", tmp_path / "x").refuses("no_such_thing")


@pytest.mark.parametrize("name", ["notes_array_record", "notes_tfrecord"])
def test_any_text_dataset_in_either_format(bilm, tfds, tmp_path, name):
    """Both fixtures were written by TFDS, with TensorFlow, from the clean file."""

    shutil.copytree(tiny.FIXTURES / "tfds", tmp_path / "tfds")
    bilm("prepare", f"tfds:{name}", "--out", tmp_path / "a").refuses("body, title", "--text-field")
    bilm("prepare", f"tfds:{name}/train", "--text-field", "body", "--out", tmp_path / "a")
    bilm("prepare", CLEAN, "--out", tmp_path / "b")
    assert open_corpus(tmp_path / "a").fingerprint == open_corpus(tmp_path / "b").fingerprint
    assert "tensorflow" not in sys.modules

    (shard,) = (tmp_path / "tfds" / name).rglob("*-of-*")
    shard.write_bytes(shard.read_bytes()[:150])
    bilm("prepare", f"tfds:{name}", "--text-field", "body", "--out", tmp_path / "c").refuses(
        shard.name
    )
