"""Whatever is damaged, a command gives the right result or exits 2."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest

import bilm_jax
from bilm_jax.corpus.store import open_corpus
from bilm_jax.errors import BilmError, DamagedError
from bilm_jax.io import integrity
from bilm_jax.runs.run import Run
from tests import reference, tiny

FORMAT_1 = tiny.FIXTURES / "format-1"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def damaged(content):
    half = len(content) // 2
    yield from (None, b"", content[:half], content[:half] + bytes(len(content) - half), LFS_POINTER)
    yield b"\n".join(sorted(content.splitlines())) + b"\n"
    yield content.replace(b"3.0", b"2.0")
    yield content + b'\n42\n[]\n{"note": "mine"}\n{"step": "1"}\n{"step": 1, "loss": 1}\n'
    yield content[:half] + bytes([content[half] ^ 1]) + content[half + 1 :] if half else b"[]"


def without_each_key(tree):
    for key, value in tree.items():
        yield {k: x for k, x in tree.items() if k != key}
        yield tree | {key: [None]}
        if isinstance(value, dict) and key not in ("config", "source_config"):
            yield from (tree | {key: inner} for inner in without_each_key(value))


def right_or_refused(path, contents, result):
    """Returns how many of the contents were refused."""
    original, right, refused = path.read_bytes(), result(), 0
    for content in contents:
        path.unlink() if content is None else path.write_bytes(content)
        try:
            assert result() == right, (path, content and content[:200])
        except BilmError:
            refused += 1
        path.write_bytes(original)
    return refused


def model_content(folder):
    """All that a model's vectors and scores depend on."""
    from bilm_jax.runs.opening import open_model

    model = open_model(folder)
    words, table = model.softmax() if folder.name != "hdf5" else (None, {})
    arrays = {name: x.tobytes() for name, x in (model.weights | model.start | table).items()}
    return model.config, model.tokenizer, words and words.words, arrays


def corpus_content(folder):
    corpus = open_corpus(folder)
    parts = [(x.tokens.tobytes(), x.offsets.tobytes()) for x in (corpus.train, corpus.heldout)]
    words = [corpus.train.spellings.word(i) for i in corpus.train.tokens]
    return corpus.vocabulary.words, corpus.tokenizer, parts, words


def task_content(folder):
    model = bilm_jax.load_task(folder)
    return model.spec, model.tokenizer, {name: x.tobytes() for name, x in model.weights.items()}


@pytest.fixture(scope="module")
def originals(tmp_path_factory, corpus, trained):
    folder = tmp_path_factory.mktemp("originals")
    for format in ("native", "hdf5"):
        bilm_jax.export(trained, folder / format, format=format)
    shutil.copytree(corpus, folder / "corpus")
    shutil.copytree(trained, folder / "run", ignore=shutil.ignore_patterns("5", "10", "15"))
    (folder / "task").mkdir()
    bilm_jax.load_task(FORMAT_1 / "task").save(folder / "task", {})
    return folder


READERS = {"corpus": corpus_content, "task": task_content}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["corpus", "run", "native", "hdf5", "task"])
def test_each_file_in_turn(kind, originals, tmp_path):
    folder = shutil.copytree(originals / kind, tmp_path / kind)
    read, refused = READERS.get(kind, model_content), 0
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        contents = list(damaged(path.read_bytes()))
        contents = contents[2:4] if "checkpoints" in path.parts else contents  # Orbax is slow
        refused += right_or_refused(path, contents, lambda: read(folder))
    assert refused >= 12


@pytest.mark.parametrize(
    "name", ["corpus/corpus.json", "run/run.json", "native/model.json", "task/task.json"]
)
def test_each_key_of_a_manifest_without_a_checksum(name, tmp_path):
    kind = name.split("/")[0]
    folder = shutil.copytree(FORMAT_1 / kind, tmp_path / kind)

    def run_content(folder):
        run = Run(folder)
        return run.read().data_order.total_steps, run.tokenizer(), run.vocabulary().words

    read = (READERS | {"run": run_content}).get(kind, model_content)
    trees = without_each_key(json.loads((tmp_path / name).read_text()))
    contents = (json.dumps(tree).encode() for tree in trees)
    assert right_or_refused(tmp_path / name, contents, lambda: read(folder)) > 20


def test_a_runs_sorted_vocabulary_is_refused_and_resuming_mends_it(trained, corpus, bilm, tmp_path):
    for source in (FORMAT_1 / "run", trained):
        run = shutil.copytree(source, tmp_path / source.parent.name)
        lines = (run / "vocab.txt").read_bytes().splitlines(keepends=True)
        for content in (lines[:50], sorted(lines)):
            (run / "vocab.txt").write_bytes(b"".join(content))
            bilm("eval", run, reference.HELDOUT).refuses("vocab.txt is damaged")
            bilm("export", run, "--out", tmp_path / "out").refuses("vocab.txt is damaged")
    assert bilm(*tiny.train_arguments(corpus, run)).code == 0
    assert (run / "vocab.txt").read_bytes() == b"".join(lines)


def test_stray_lines_and_a_damaged_heartbeat_stop_nothing(trained, corpus, bilm, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "metrics.jsonl").write_bytes(list(damaged((run / "metrics.jsonl").read_bytes()))[-2])
    (run / "status.json").write_text('{"state": "running"}')
    assert "5 stray lines" in bilm("status", run).err
    assert bilm("report", run, "--out", tmp_path / "r.html").code == 0
    assert bilm(*tiny.train_arguments(corpus, run)).code == 0
    assert tiny.metrics(run) == tiny.metrics(trained)


def test_a_large_file_is_verified_once_until_it_changes(corpus, bilm, tmp_path, monkeypatch):
    tokens, hashed = shutil.copytree(corpus, tmp_path / "corpus") / "train.tokens", []
    honest = integrity.sha256
    monkeypatch.setattr(integrity, "REMEMBERED_BYTES", tokens.stat().st_size)
    monkeypatch.setattr(integrity, "sha256", lambda path: hashed.append(path) or honest(path))
    for _ in range(2):
        open_corpus(tokens.parent)
    assert hashed.count(tokens) == 1
    before = tokens.stat()
    with tokens.open("r+b") as file:
        file.write(bytes(before.st_size // 2))
    os.utime(tokens, ns=(before.st_atime_ns, before.st_mtime_ns))
    bilm(*tiny.train_arguments(tokens.parent, tmp_path / "run")).refuses("train.tokens", "checksum")


@pytest.mark.parametrize("value, cause", [(np.nan, "holds a NaN"), (3e38, "weights are huge")])
def test_weights_that_give_no_finite_vectors_are_refused(value, cause, bilm, tmp_path):
    model = shutil.copytree(FORMAT_1 / "hdf5", tmp_path / "model")
    with h5py.File(model / "weights.hdf5", "r+") as file:
        file["char_embed"][ord("e")] = file["CNN_proj/W_proj"][:] = value
    bilm("embed", model, reference.HELDOUT, "--out", tmp_path / "out.hdf5").refuses(cause)
    bilm("export", model, "--out", tmp_path / "out").refuses(cause)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_file_that_is_no_model_is_called_what_it_is(bilm, tmp_path):
    shutil.make_archive(tmp_path / "model", "gztar", FORMAT_1 / "hdf5")
    (tmp_path / "lfs.hdf5").write_bytes(LFS_POINTER)
    (tmp_path / "page.hdf5").write_text("\n<!DOCTYPE html>")
    words = shutil.copy(FORMAT_1 / "hdf5/weights.hdf5", tmp_path / "words.hdf5")
    with h5py.File(words, "r+") as file:
        file.move("char_embed", "embedding")
    causes = {
        "model.tar.gz": "tar archive",
        "lfs.hdf5": "Git LFS pointer",
        "page.hdf5": "web page",
        "words.hdf5": "looks words up",
    }
    for name, cause in causes.items():
        result = bilm("export", tmp_path / name, "--out", tmp_path / "out")
        result.refuses(cause)
        assert "damaged" not in result.err.replace(str(tmp_path), "")
    for name in ("model.tar.gz", "lfs.hdf5"):
        bilm("prepare", tmp_path / name, "--out", tmp_path / "out").refuses(causes[name])


def test_options_beside_our_weights_must_agree_unless_they_are_named(tmp_path):
    model = shutil.copytree(FORMAT_1 / "hdf5", tmp_path / "model")
    options = model / "options.json"
    options.write_text(options.read_text().replace("50", "10"))
    with pytest.raises(BilmError, match="max_characters is 10"):
        bilm_jax.load(model)
    named = bilm_jax.load(model / "weights.hdf5", options=options)
    assert named.stored.config.encoder.max_characters == 10


def test_a_runs_sentencepiece_model_has_a_checksum(trained, tmp_path):
    from bilm_jax.text.tokenizers import Tokenizer

    run = Run(shutil.copytree(trained, tmp_path / "run"))
    run.write(run.read(), Tokenizer("sentencepiece", pieces=b"one"), run.vocabulary())
    assert run.tokenizer().pieces == b"one"
    (run.path / "tokenizer.model").write_bytes(b"two")
    with pytest.raises(DamagedError, match=r"tokenizer\.model is damaged"):
        run.tokenizer()
