"""Whatever is cached is replaced once it is damaged, and only then."""

import os
import shutil

import pytest

import bilm_jax
from bilm_jax.corpus.store import open_corpus
from bilm_jax.io.cache import cached_folder
from bilm_jax.io.downloads import download
from tests import reference, tiny


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    written = path.stat().st_mtime
    path.write_bytes(content)
    os.utime(path, (written + 1, written + 1))  # a clock tick may be longer than this test


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BILM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit, os.unlink])
def test_a_damaged_folder_is_filled_again(damage):
    fills = []

    def fill(folder):
        fills.append(folder)
        (folder / "inner").mkdir()
        (folder / "inner/file").write_text("content")

    file = cached_folder("models", "key", fill) / "inner/file"
    os.utime(file, (0, 0))  # as a copy of the cache does
    cached_folder("models", "key", fill)
    assert len(fills) == 1
    damage(file)
    cached_folder("models", "key", fill)
    assert len(fills) == 2 and file.read_text() == "content"


def test_a_folder_that_an_earlier_release_cached_is_kept(cache):
    (cache / "models/key").mkdir(parents=True)
    (cache / "models/key/file").write_text("old")
    assert (cached_folder("models", "key", pytest.fail) / "file").read_text() == "old"


def test_a_damaged_copy_of_a_zipped_model_gives_the_same_weights(cache, tmp_path):
    (tmp_path / "model").mkdir()
    for name in ("weights.hdf5", "options.json"):
        shutil.copy(reference.FOLDER / name, tmp_path / "model")
    archive = shutil.make_archive(tmp_path / "model", "zip", tmp_path / "model")
    before = bilm_jax.load(archive).stored.weights
    flip_a_bit(next(cache.glob("models/*/weights.hdf5")))
    tiny.assert_same_bits(bilm_jax.load(archive).stored.weights, before)


def test_a_damaged_copy_of_a_corpus_in_a_bucket_is_fetched_again(bucket, cache):
    bilm_jax.prepare(reference.HELDOUT, "gs://bucket/corpus")
    before = open_corpus("gs://bucket/corpus").train.tokens.tolist()
    cut_short(next(cache.glob("corpora/*/train.tokens")))
    assert open_corpus("gs://bucket/corpus").train.tokens.tolist() == before


def test_a_damaged_download_is_fetched_again(server):
    (server.folder / "file").write_text("content")
    flip_a_bit(download(f"{server.url}/file"))
    for _ in range(2):
        assert download(f"{server.url}/file").read_text() == "content"
    assert len(server.requests) == 2


@pytest.mark.parametrize("gives_versions", [True, False])
def test_a_download_never_joins_two_versions_of_a_file(server, gives_versions):
    server.gives_versions = gives_versions
    server.drop_after = 100_000
    (server.folder / "file").write_bytes(b"a" * 1_000_000)
    with pytest.raises(bilm_jax.BilmError, match="could not be downloaded"):
        download(f"{server.url}/file")
    server.drop_after = None
    (server.folder / "file").write_bytes(b"b" * 1_000_000)
    assert set(download(f"{server.url}/file").read_bytes()) == set(b"b")
