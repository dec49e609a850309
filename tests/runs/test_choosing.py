"""The checkpoint that a run stands for, when the user names none."""

import json
import shutil

import pytest

import bilm_jax
from bilm_jax.runs.opening import describe_model
from bilm_jax.runs.run import Run
from tests import tiny


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_a_diverged_run_stands_for_its_last_good_checkpoint(run, bilm, tmp_path):
    edit(run / "status.json", lambda status: status.update(state="diverged", good_step=10))
    assert bilm_jax.load(run).stored.history["step"] == describe_model(run).history["step"] == 10
    assert bilm_jax.load(run, 20).stored.history["step"] == 20
    exported = bilm("export", run, "--out", tmp_path / "export")
    assert "last good checkpoint, step 10" in exported.err and "checkpoints/10" in exported.out

    edit(run / "status.json", lambda status: status.update(good_step=None))
    bilm("export", run, "--out", tmp_path / "other").refuses("none of its checkpoints", "--step")


def test_so_does_a_run_that_was_killed_as_it_blew_up(run):
    def blow_up(description):
        description["custom_metadata"]["content"]["health"].update(spike_steps=40, good_step=15)

    (run / "status.json").unlink()
    edit(run / "checkpoints/20/_CHECKPOINT_METADATA", blow_up)
    assert bilm_jax.load(run).stored.history["step"] == 15


def test_status_and_export_name_a_far_better_checkpoint(run, trained, bilm, tmp_path):
    (run / "metrics.jsonl").write_text("")
    Run(run).write_perplexities({10: 50.0, 20: 80.0})
    assert "Best: held-out perplexity 50.0, at step 10" in bilm("status", run).out
    better = "Step 10 is better: its held-out perplexity is 50.0, against 80.0"
    assert better in bilm("export", run, "--out", tmp_path / "export").err
    assert "is better" not in bilm("export", trained, "--out", tmp_path / "sound").err


def test_evaluations_on_other_text_are_not_compared(run, corpus, bilm):
    result = bilm(*tiny.train_arguments(corpus, run, "train.steps=21", "eval.max_targets=30"))
    assert "now evaluates on other text" in result.err
    assert list(Run(run).perplexities()) == [21] and Run(run).choose_step("best") == 21
