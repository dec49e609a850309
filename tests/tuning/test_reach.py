"""`reach`, with real runs."""

import json
import logging
import re
import shutil

import jax
import pytest

import bilm_jax
from bilm_jax.runs.reach_folder import ReachFolder
from bilm_jax.runs.run import Run
from bilm_jax.tuning.series import Series
from tests import jobs, reference, tiny

SETTINGS = "train.steps=32", "checkpoint.every_steps=0", "log={tensorboard: false, every_steps: 4}"
TARGET = 38


def reach_arguments(corpus, out, *settings, target=TARGET):
    arguments = tiny.train_arguments(corpus, out, *SETTINGS, *settings)[1:]
    return ["reach", *arguments, "--perplexity", target, "--json"]


def results(out):
    return {x.first_step: x.perplexity for x in ReachFolder(out).cool_downs()}


class Compilations(logging.Handler):
    def __init__(self):
        super().__init__()
        self.names = []

    def emit(self, record):
        self.names += re.findall(r"^Finished XLA compilation of (\S+)", record.getMessage())


@pytest.fixture(scope="module")
def reached(tmp_path_factory, corpus):
    out = tmp_path_factory.mktemp("reached") / "out"
    compiled = Compilations()
    logging.getLogger("jax").addHandler(compiled)
    with jax.log_compiles():
        result = bilm_jax.reach(tiny.CONFIG, corpus, out, perplexity=TARGET, overrides=SETTINGS)
    logging.getLogger("jax").removeHandler(compiled)
    return out, result, compiled.names


def test_it_goes_on_from_the_uncooled_run_until_a_cool_down_meets_the_target(reached):
    out, result, compiled = reached
    folder = ReachFolder(out)
    *misses, last = folder.cool_downs()
    assert misses and all(miss.perplexity > TARGET for miss in misses)
    assert result.reached and result.perplexity == last.perplexity <= TARGET

    assert len(set(tiny.metrics(folder.stable.path, "learning_rate").values())) == 1
    rates = tiny.metrics(last.run.path, "learning_rate")
    assert rates[last.last_step] < 0.5 * 0.2
    cooling = sum(x.last_step - x.first_step for x in folder.cool_downs())
    assert result.total_steps == last.first_step + cooling
    assert sum("train_step" in name for name in compiled) <= 1


def test_its_folder_opens_as_its_best_cooled_model(reached, corpus, bilm, tmp_path):
    out, result, _ = reached
    evaluation = bilm("eval", out, reference.HELDOUT, "--json").json
    assert evaluation["perplexity"] == pytest.approx(result.perplexity, rel=1e-5)
    status = bilm("status", out, "--json").json
    assert (status["state"], status["best_step"]) == ("finished", result.step)

    assert bilm("report", out, "--out", tmp_path / "report.html").code == 0
    page = (tmp_path / "report.html").read_text()
    assert "out, stable" in page and all(f"cooled from {step}" in page for step in results(out))

    branch = "train", "--data", corpus, "--out", tmp_path / "branch", "--branch-from", out
    for _ in range(2):
        assert bilm(*branch).code == 0
    assert tiny.steps(tmp_path / "branch") == [result.step]


@pytest.mark.slow
def test_it_resumes_from_its_mirror_to_the_same_bits(
    reached, corpus, bilm, on_s3, tmp_path, monkeypatch
):
    def stop_in_the_last_cool_down(series, live):
        if live.step > max(results(reached[0])):
            live.stop()

    out = tmp_path / "out"
    command = reach_arguments(corpus, out, f"checkpoint.mirror={on_s3}", "log.every_steps=1")
    with monkeypatch.context() as patch:
        patch.setattr(Series, "_stop_if_asked", stop_in_the_last_cool_down)
        stopped = bilm(*command)
    assert stopped.code == 130 and not json.loads(stopped.out)["reached"]
    shutil.rmtree(out)

    launched = bilm("launch", "local", "--dry-run", "--", *command)
    assert launched.code == 0, launched.err
    assert bilm(*command).json["total_steps"] == reached[1].total_steps
    assert results(out) == results(on_s3) == results(reached[0])
    ours, theirs = (ReachFolder(x).best().run.path for x in (out, reached[0]))
    tiny.assert_same_bits(tiny.checkpoint(ours), tiny.checkpoint(theirs))

    before = tiny.snapshot(out / "stable"), tiny.snapshot(out / "cooled")
    assert bilm(*command).json["reached"]
    assert (tiny.snapshot(out / "stable"), tiny.snapshot(out / "cooled")) == before


def test_a_time_limit_ends_it_with_a_cooled_model(corpus, bilm, tmp_path):
    command = reach_arguments(corpus, tmp_path, "train.steps=9000", "train.max_minutes=1e-9")
    for _ in range(2):
        result = bilm(*command)
        printed = json.loads(result.out)
        assert result.code == 4 and not printed["reached"] and printed["total_steps"] == 2
        assert "Did not reach" in result.err and "minutes are up" in printed["message"]
    assert bilm_jax.load(tmp_path).stored.history["step"] == printed["step"] == 2


def test_a_target_out_of_reach_ends_with_a_plain_message(corpus, bilm, tmp_path):
    slow = "optimizer.learning_rate=1e-6", "train.steps=4"
    result = bilm(*reach_arguments(corpus, tmp_path, *slow, target=2))
    assert result.code == 4 and "More training no longer helps" in result.err
    assert json.loads(result.out)["perplexity"] == min(results(tmp_path).values())


def test_mistakes(reached, trained, corpus, bilm, tmp_path):
    out = reached[0]
    for launcher in ([], ["launch", "slurm", "--dry-run", "--"]):
        bilm(*launcher, *reach_arguments(corpus, out, "seed=1")).refuses("seed is 1")
        bilm(*launcher, *reach_arguments(corpus, out, "eval.max_targets=9")).refuses("other text")
        bilm(*launcher, *reach_arguments(corpus, trained)).refuses("is a run")
        for target in ("nan", 0.5):
            bilm(*launcher, *reach_arguments(corpus, tmp_path, target=target)).refuses(target)
    printed = bilm("launch", "slurm", "--dry-run", "--", *reach_arguments(corpus, out)).out
    assert " reach --data=" in printed and f"--perplexity={TARGET}" in printed
    bilm(*tiny.train_arguments(corpus, out)).refuses("is not a run")
    ReachFolder(tmp_path).write(50)
    bilm("eval", tmp_path, reference.HELDOUT).refuses("no cooled model")


@pytest.mark.slow
def test_two_processes_share_the_job_and_a_missed_target_is_not_restarted(corpus, tmp_path):
    out, log = tmp_path / "out", tmp_path / "log"
    slow = "optimizer.learning_rate=1e-6", "train.steps=4"
    assert jobs.launch(2, reach_arguments(corpus, out, *slow, target=2), log).wait(300) == 4
    assert "Restarting" not in log.read_text() and log.read_text().count('"total_steps"') == 1
    assert Run(out / "stable").steps() and len(results(out)) > 1
