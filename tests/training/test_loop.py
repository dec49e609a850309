"""The loop and its policy, around a trainer that only records what it is asked. No JAX runs."""

import math
import subprocess
import sys

import pytest

from bilm_jax import load_config
from bilm_jax.runtime.signals import Signals
from bilm_jax.training.loop import Listener, Step, run_loop
from bilm_jax.training.policy import Policy, Position

BASE = {"train.steps": 10, "checkpoint.every_steps": 4, "eval.every_steps": 6}


class Recorder:
    """With `peer`, it acts as one of several processes: a step stays in flight, and flags come
    back only with a step's result."""

    vocabulary = 100

    def __init__(self, peer=False, loss=lambda step: 1.0, signal_at=None, start=0):
        self.alone, self.steps_in_flight = not peer, int(peer)
        self.loss, self.signal_at, self.step = loss, signal_at, start
        self.signals, self.saves, self.evaluations = Signals(), [], []

    def run(self, overrides=(), perplexities=()):
        config = load_config("elmo", BASE | dict(overrides))
        policy = Policy(config, 100, True, self.signals, Position(self.step))
        policy.perplexities = dict(perplexities)
        return run_loop(self, policy, Listener())

    def agree(self, flags):
        return flags

    def start_step(self, flags):
        self.step += 1
        self.signals.preempted |= self.step == self.signal_at
        result = Step(self.loss(self.step), 1.0, flags)
        return lambda: result

    def save(self, position, perplexities):
        assert position.step == self.step, "a later step is already changing the state"
        self.saves.append(self.step)

    def evaluate(self, poll):
        poll()
        self.evaluations.append(self.step)
        return (60.0 / self.step,) * 3

    def compile(self): ...
    def finish_saving(self, perplexities): ...


both = pytest.mark.parametrize("peer", [False, True], ids=["alone", "one step in flight"])


@both
def test_it_saves_on_schedule_before_each_evaluation_and_at_the_end(peer):
    result = (trainer := Recorder(peer)).run()
    assert (trainer.saves, trainer.evaluations) == ([4, 6, 8, 10], [6, 10])
    assert (result.state, result.step, result.heldout_perplexity) == ("finished", 10, 6.0)


@both
def test_a_signal_saves_the_last_step_that_started(peer):
    result = (trainer := Recorder(peer, signal_at=1)).run({"checkpoint.every_steps": 0})
    assert result.state == "preempted" and trainer.saves == [result.step] == [3 if peer else 1]
    assert not trainer.evaluations


@both
def test_a_target_perplexity_ends_the_run_at_the_evaluation_that_reaches_it(peer):
    result = Recorder(peer).run({"train.steps": 99, "train.target_perplexity": 5})
    assert result.step == 12 and "target perplexity" in result.message


@both
def test_a_time_limit_ends_the_run_with_an_evaluation(peer):
    result = (trainer := Recorder(peer)).run({"train.steps": 99, "train.max_minutes": 1e-12})
    assert "time limit" in result.message and trainer.evaluations == [result.step] < [5]


@both
def test_steps_that_are_not_finite_are_never_saved(peer):
    trainer = Recorder(peer, loss=lambda step: math.nan if step > 4 else 1.0)
    result = trainer.run({"train.steps": 99, "train.max_skipped_steps": 5})
    assert result.state == "diverged" and trainer.saves == [4] and "step 4 is" in result.message


@both
def test_a_run_recovers_from_a_bad_step_but_cannot_end_on_one(peer):
    assert Recorder(peer, lambda step: math.inf if step == 8 else 1.0).run().state == "finished"
    assert Recorder(peer, lambda step: math.inf if step == 10 else 1.0).run().state == "diverged"


def test_a_resumed_run_makes_up_only_for_an_evaluation_that_it_missed():
    for known, expected in (({}, [6, 10]), ({6: 1.0}, [10])):
        (trainer := Recorder(start=6)).run(perplexities=known)
        assert trainer.evaluations == expected
    assert "Nothing to do" in Recorder(start=10).run(perplexities={10: 1.0}).message


def test_the_loop_does_not_import_jax():
    check = "import sys, bilm_jax.training.loop; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
