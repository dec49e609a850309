import math
import shutil

import pytest

from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm import joint
from bilm_jax.training.step.agreement import Difference
from bilm_jax.training.step_check import PLAIN, StepCheck, TimedStep
from tests import jobs, tiny


def doctor_arguments(*arguments):
    return ["doctor", *tiny.train_arguments(*arguments)[1:]]


@pytest.mark.slow
def test_it_measures_a_checkpoint_and_the_step_and_leaves_the_run_alone(
    bilm, trained, corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr("bilm_jax.runtime.devices.bfloat16_instructions", lambda: None)
    monkeypatch.setattr("bilm_jax.training.step_check._TIMED_S", 0.05)
    run = shutil.copytree(trained, tmp_path / "run")
    monkeypatch.setattr("bilm_jax.planning.network_check.network_warnings", lambda _: ["Slow."])
    found = bilm(*doctor_arguments(corpus, run), "--json").json
    assert [(host["devices"], host["device_kind"]) for host in found["hosts"]] == [(4, "cpu")]
    assert found["checkpoint_bytes"] == sum(x.nbytes for x in tiny.checkpoint(trained).values())
    assert found["save_s"] >= found["save_pause_s"] > 0 and found["all_reduce_s"] > 0
    assert found["assumed_all_reduce_s"] is None  # these are CPUs
    assert found["warnings"] == ["Slow."]
    files = [{x.relative_to(r) for x in r.rglob("*") if x.is_file()} for r in (run, trained)]
    assert files[0] == files[1]
    own, plain = found["steps"]
    assert (own["form"], plain["form"]) == ("float32, scan LSTM", "plain float32")
    assert own["agrees"] and own["largest_difference"]["error"] < 1e-4
    assert own["tokens_per_s"] == pytest.approx(40 / own["step_s"]) and own["estimated_step_s"] > 0
    assert found["fastest"] == ["cluster.lstm=scan"]


@pytest.mark.slow
def test_it_catches_a_kernel_whose_gradient_is_wrong(bilm, corpus, tmp_path, monkeypatch):
    """The broken kernel joins positions in the wrong order, which leaves the loss as it is."""
    join = joint.join_rows
    monkeypatch.setattr(joint, "join_rows", lambda compute, parts: join(compute, parts[::-1]))
    # No other test has this dropout, so none is given the broken step.
    settings = "cluster.emulate=gpu", "train={unroll: 2, dropout: 0.11}", "model.lstm.layers=1"
    bilm(*doctor_arguments(corpus, tmp_path, *settings)).refuses(
        "(bfloat16, unrolled LSTM) disagrees",
        "gradient of lstm0",
        "With --set cluster.lstm=scan it agrees",
    )


def form(dtype, lstm, step_s, error=0.0):
    difference = Difference("loss", error, limit=0.1)
    return TimedStep(Compute(dtype, lstm=lstm), [f"cluster.lstm={lstm}"], step_s, difference, None)


@pytest.mark.parametrize(
    "other, chosen",
    [
        (form("float32", "scan", 0.9), "scan"),
        pytest.param(form("float32", "scan", 0.99), "unrolled", id="hardly faster"),
        pytest.param(form("float32", "scan", 0.5, error=0.2), "unrolled", id="wrong"),
        pytest.param(form("float32", "scan", 0.5, error=math.nan), "unrolled", id="not a number"),
        pytest.param(form("bfloat16", "scan", 0.5), "unrolled", id="another precision"),
    ],
)
def test_the_fastest_form_is_one_that_is_safe_to_change_to(other, chosen):
    forms = [form("float32", "unrolled", 1.0), other, TimedStep(PLAIN, [], 0.1, None, None)]
    assert StepCheck(forms, 1, 1).fastest.settings == [f"cluster.lstm={chosen}"]


@pytest.mark.slow
def test_it_proves_a_gpus_step_of_the_fast_recipe_on_two_processes(corpus, tmp_path):
    settings = "cluster.emulate=gpu", "train.unroll=2", "model.lstm.layers=1", "optimizer.name=muon"
    command = doctor_arguments(corpus, tmp_path / "run", *settings)
    assert [x.wait(300) for x in jobs.start_by_hand([command] * 2, tmp_path)] == [0, 0]
    leader, other = ((tmp_path / f"{index}.log").read_text() for index in (0, 1))
    assert leader.count("Agrees") == 2 and "precision: --set cluster.lstm=" in leader
    assert "tokens/s" not in other


@pytest.mark.slow
def test_it_names_hosts_that_do_not_share_the_folder(corpus, tmp_path):
    commands = [doctor_arguments(corpus, tmp_path / x, "cluster.timeout_s=5") for x in "ab"]
    for index, process in enumerate(jobs.start_by_hand(commands, tmp_path)):
        assert process.wait(120) == 2
        assert "All hosts must share --out" in (tmp_path / f"{index}.log").read_text()


def test_a_job_for_accelerators_does_not_run_on_the_cpu(bilm, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("BILM_ACCELERATOR", "gpu")
    for arguments in (doctor_arguments, tiny.train_arguments):
        bilm(*arguments(corpus, tmp_path / "run")).refuses("only the CPU", "cuda12")
    assert not (tmp_path / "run").exists()
