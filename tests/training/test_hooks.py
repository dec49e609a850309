"""The user's hooks and optimiser, and `bilm stop`'s request."""

import threading

import numpy as np
import optax
import pytest

import bilm_jax
from bilm_jax.runs.lease import read_status, request_stop
from bilm_jax.runs.run import Run
from tests import jobs, reference, tiny

SHORT = {"train.steps": 4, "eval.every_steps": 0, "log.tensorboard": False}


def test_a_hook_gets_the_model_of_its_step_and_a_stopped_run_resumes(trained, corpus, tmp_path):
    models = {}

    def hook(run):
        if run.step == 10:
            models[run.step] = run.model()
        if run.step == 13:
            run.stop()

    result = bilm_jax.train(tiny.CONFIG, corpus, tmp_path, hooks=[hook])
    assert (result.state, result.step, tiny.steps(tmp_path)[-1]) == ("stopped", 13, 13)
    assert bilm_jax.train(tiny.CONFIG, corpus, tmp_path, hooks=[hook]).state == "finished"
    tiny.assert_same_bits(tiny.checkpoint(tmp_path), tiny.checkpoint(trained))

    live, stored = models[10], bilm_jax.load(trained, 10)
    np.testing.assert_array_equal(*(x.embed([["the", "bank"]]) for x in (live, stored)))
    ours, theirs = (x.evaluate(reference.HELDOUT).perplexity for x in (live, stored))
    assert ours == theirs


def test_the_logged_norms_are_those_of_the_dense_weights(corpus, tmp_path):
    weights = []

    def hook(run):
        weights.append(np.concatenate([x.ravel() for x in run.model().stored.weights.values()]))

    bilm_jax.train(tiny.CONFIG, corpus, tmp_path, overrides=SHORT, hooks=[hook])
    for key, expected in (("weight_norm", weights[3]), ("update_norm", weights[3] - weights[2])):
        assert tiny.metrics(tmp_path, key)[4] == pytest.approx(np.linalg.norm(expected), rel=1e-5)


@pytest.mark.slow
def test_one_process_can_stop_a_job_and_all_get_the_model(corpus, tmp_path):
    script = f"""
import sys, jax, bilm_jax
def hook(run):
    if run.step == 3:
        print("perplexity", run.model().evaluate({str(reference.HELDOUT)!r}).perplexity)
        if jax.process_index() == 1:
            run.stop()
result = bilm_jax.train({str(tiny.CONFIG)!r}, *sys.argv[1:], hooks=[hook])
print(result.state, result.step)
"""
    run, prefixes = tmp_path / "run", dict.fromkeys((0, 1), ("-c", script))
    processes = jobs.start_by_hand([[corpus, run]] * 2, tmp_path, prefixes)
    assert [process.wait(300) for process in processes] == [0, 0]
    expected = bilm_jax.load(run).evaluate(reference.HELDOUT).perplexity
    for index in (0, 1):
        words = (tmp_path / f"{index}.log").read_text().split()
        assert float(words[words.index("perplexity") + 1]) == pytest.approx(expected, rel=1e-5)
        assert words[words.index("stopped") + 1] == "3"


def test_a_request_to_stop_reaches_only_the_running_job(corpus, tmp_path):
    answers = []
    asking = threading.Thread(target=lambda: answers.append(request_stop(Run(tmp_path))))
    settings = *jobs.ENDLESS, "cluster.timeout_s=5"
    hooks = [lambda run: run.step == 1 and asking.start()]
    result = bilm_jax.train(tiny.CONFIG, corpus, tmp_path, overrides=settings, hooks=hooks)
    asking.join()
    assert (result.state, answers, tiny.steps(tmp_path)[-1]) == ("stopped", [True], result.step)
    assert read_status(Run(tmp_path))["state"] == "stopped" and not request_stop(Run(tmp_path))


@pytest.mark.slow
def test_an_optax_optimizer_takes_its_own_steps_and_resumes_exactly(corpus, bilm, tmp_path):
    """Besides counts and moments, this state holds a random key and a boolean."""
    noise = optax.add_noise(1e-4, 0.5, key=0)
    own = optax.apply_if_finite(optax.chain(noise, optax.lion(0.01, weight_decay=0)), 3)
    for run, steps in (("whole", 4), ("resumed", 2), ("resumed", 4)):
        settings = SHORT | {"train.steps": steps}
        bilm_jax.train(tiny.CONFIG, corpus, tmp_path / run, overrides=settings, optimizer=own)
    whole, resumed = (tiny.checkpoint(tmp_path / run) for run in ("whole", "resumed"))
    tiny.assert_same_bits(whole, resumed)
    size = sum(x.size for x in bilm_jax.load(tmp_path / "whole").stored.weights.values())
    assert tiny.metrics(tmp_path / "whole", "update_norm")[4] == pytest.approx(0.01 * size**0.5)
    assert not tiny.metrics(tmp_path / "whole", "learning_rate")

    bilm("train", "--data", corpus, "--out", tmp_path / "whole").refuses("the same `optimizer=`")
    for optimizer, message in ((optax.adam(0.1), "the same `optimizer=`"), ("lion", "Optax")):
        with pytest.raises(bilm_jax.BilmError, match=message):
            branch = {"branch_from": tmp_path / "whole", "optimizer": optimizer}
            bilm_jax.train(None, corpus, tmp_path / "branch", **branch)
    assert bilm("report", tmp_path / "whole", "--out", tmp_path / "report.png").code == 0
