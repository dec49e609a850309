"""Runs on several corpora, and on a vocabulary that has grown."""

import signal
from contextlib import closing

import numpy as np
import pytest

import bilm_jax
from bilm_jax.corpus.mixture import Mixture
from bilm_jax.corpus.store import open_corpus
from tests import jobs, reference, tiny


@pytest.fixture(scope="module")
def other(tmp_path_factory, corpus):
    """The main corpus's text with its words reversed, on the same vocabulary."""
    folder = tmp_path_factory.mktemp("other")
    for name in ("train", "heldout"):
        lines = (reference.FOLDER / f"{name}.txt").read_text("utf-8").splitlines()
        reversed_text = "".join(" ".join(["zzz", *line.split()[::-1]]) + "\n" for line in lines)
        (folder / f"{name}.txt").write_text(reversed_text, "utf-8")
    options = {"vocab": corpus, "heldout": folder / "heldout.txt"}
    bilm_jax.prepare(folder / "train.txt", folder / "reversed", **options)
    return folder / "reversed"


@pytest.mark.slow
def test_each_heldout_set_is_reported_and_the_mixture_is_remembered(
    corpus, other, trained, bilm, tmp_path
):
    run, texts = tmp_path / "run", [reference.HELDOUT, other.parent / "heldout.txt"]
    log = bilm(*tiny.train_arguments(corpus, run, "train.steps=10"), "--mix", f"{other}=0.3").err
    assert "corpus 0.7, reversed 0.3" in log and "; on reversed" in log
    assert bilm(*tiny.train_arguments(corpus, run, "train.steps=20")).code == 0
    assert tiny.metrics(run)[1] != tiny.metrics(trained)[1]
    result = bilm("eval", run, *texts, "--json").json
    for text, key in zip(texts, ("heldout_perplexity", "heldout_perplexity/reversed"), strict=True):
        own = result["by_text"][str(text)]["perplexity"]
        assert own == pytest.approx(tiny.metrics(run, key)[20], rel=1e-5)
    assert result["targets"] == sum(own["targets"] for own in result["by_text"].values())
    assert f"{texts[1]}: perplexity" in bilm("eval", run, *texts).out
    bilm(*tiny.train_arguments(corpus, run), f"--mix={other}=0.5").refuses("=0.3", "--branch-from")
    bilm("export", run, "--out", tmp_path / "export")
    assert "`reversed` at 0.3" in (tmp_path / "export/README.md").read_text()
    bilm("report", run, "--out", tmp_path / "report.html")
    assert "run, on reversed" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_corpus_of_weight_0_is_only_watched(corpus, other, trained, tmp_path):
    bilm_jax.train(None, corpus, tmp_path, branch_from=trained, step=10, mix={other: 0})
    assert tiny.metrics(tmp_path).items() <= tiny.metrics(trained).items()
    assert list(tiny.metrics(tmp_path, "heldout_perplexity/reversed")) == [10, 20]


@pytest.mark.slow
def test_a_mixed_run_that_is_killed_reads_the_same_batches_on_other_processes(
    corpus, other, tmp_path
):
    def command(run):
        return [
            *tiny.train_arguments(corpus, tmp_path / run, "train.steps=40"),
            f"--mix={other}=0.3",
        ]

    log = tmp_path / "log"
    assert tiny.spawn(command("calm"), log).wait(300) == 0
    dying = jobs.with_fault(
        "bilm_jax.training.trainer.Trainer.save",
        "a[0].step == 15",
        "import os; os.kill(os.getpid(), 9)",
    )
    assert tiny.spawn(command("killed"), log, prefix=dying).wait(300) == -signal.SIGKILL
    assert jobs.launch(2, command("killed"), log).wait(300) == 0
    assert "Resuming from step" in log.read_text()
    calm, killed = (tiny.metrics(tmp_path / run) for run in ("calm", "killed"))
    assert killed == pytest.approx(calm, abs=1e-4)


def test_mistakes_in_a_mixture(corpus, other, bilm, tmp_path):
    command = tiny.train_arguments(corpus, tmp_path / "run")
    smaller = tiny.make_corpus(tmp_path, max_size=90)
    for mix, phrase in (
        ([f"{smaller}=0.1"], f"--vocab {corpus}"),
        ([f"{other}=1"], "under 1"),
        ([f"{other}=nan"], "at least 0"),
        ([f"{other}=1e-9"], "rounds to nothing"),
        ([f"{other}=0.6", f"{smaller}=0.4"], "leaves none"),
        ([f"{other}=0.1", f"{other}=0.2"], "twice"),
        ([f"{corpus}=0.1"], "is the corpus of --data"),
        ([f"{tmp_path}/absent=0.1"], "no such corpus"),
    ):
        bilm(*command, *(f"--mix={x}" for x in mix)).refuses(phrase)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_extended_vocabulary_keeps_the_models_words(trained, corpus, bilm, tmp_path):
    old = open_corpus(corpus).vocabulary.words
    (text := tmp_path / "text").write_text(f"quark gluon quark {old[5]} boson\n" * 30 + "muon\n")

    def prepare(name, *options):
        return bilm("prepare", text, "--heldout", text, "--out", tmp_path / name, *options)

    result = prepare("wide", "--extend-vocab", trained, "--min-count", 2)
    assert "101 words kept, 3 added, 0 dropped" in result.out
    assert open_corpus(tmp_path / "wide").vocabulary.words == [*old, "quark", "boson", "gluon"]
    result = prepare("cut", "--extend-vocab", trained, "--max-vocab", 90, "--json")
    assert [result.json[f"{x}_words"] for x in ("kept", "added", "dropped")] == [90, 0, 11]
    assert "leaves out 11" in result.err
    assert "--extend-vocab" in prepare("same", "--vocab", trained, "--max-vocab", 200).err
    prepare("x", "--extend-vocab", reference.FOLDER / "absent").refuses("has no vocab.txt")
    prepare("x", "--extend-vocab", trained, "--vocab", trained).refuses("neither")

    def adapt(name):
        command = tiny.train_arguments(tmp_path / name, tmp_path / f"{name}-run", "train.steps=10")
        return bilm(*command, "--init-from", trained).err

    assert "101 words kept, 3 added, 0 dropped" in (log := adapt("wide")) and "lacks" not in log
    perplexities = tiny.metrics(tmp_path / "wide-run", "heldout_perplexity")
    assert list(perplexities) == [0, 10] and perplexities[10] < perplexities[0]
    assert "lacks 11 of the model's 101 words" in adapt("cut")


def test_starting_from_a_model_reads_on_where_it_ended(
    trained, corpus, bilm, tmp_path, monkeypatch
):
    def recording(self, steps, rows, honest=Mixture.read_steps):
        batches = honest(self, steps, rows)
        read.update(zip(steps, batches, strict=True))
        return batches

    with closing(Mixture.of(open_corpus(corpus), bilm_jax.load_config(tiny.CONFIG))) as data:
        unread, read = data.read(20, range(8)), {}
    monkeypatch.setattr(Mixture, "read_steps", recording)
    bilm("export", trained, "--out", export := tmp_path / "export")
    command = tiny.train_arguments(corpus, run := tmp_path / "run", "train.steps=1")
    assert "has read 1.67 epochs of corpus" in bilm(*command, "--init-from", export).err
    np.testing.assert_array_equal(read[0], unread)
    before, baseline = (tiny.metrics(x, "heldout_perplexity") for x in (trained, run))
    assert baseline[0] == pytest.approx(before[20], rel=1e-6)

    old = tiny.FIXTURES / "format-1"
    command = tiny.train_arguments(old / "corpus", tmp_path / "old", "train.steps=1")
    assert "has read 0.83 epochs" in bilm(*command, "--init-from", old / "native").err
