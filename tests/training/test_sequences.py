"""Seeded sequences of operations on runs, and what must hold after each of them.

Every run is first trained unbroken in another folder. That twin says what the run itself must do,
however often it is interrupted.
"""

import contextlib
import random
from dataclasses import dataclass, field
from pathlib import Path

import optax
import pytest

import bilm_jax
from bilm_jax.runs.run import Run
from tests import reference, tiny

TEXT = reference.FOLDER / "train.txt"
SETTINGS = {
    "model.lstm.layers": 1,
    "train": {"steps": 6, "max_spike_steps": None},
    "log.tensorboard": False,
    "eval.every_steps": 2,
    "checkpoint": {"every_steps": 0, "keep": 2},
}
# The softmax's rate is far too high, so that the last checkpoint is seldom the best.
RATES = {"learning_rate": 0.02, "table_learning_rate": 3, "warmup_steps": 2, "weight_decay": 0.5}
LION = optax.lion(0.01, weight_decay=0.5)


@dataclass
class Subject:
    path: Path
    call: dict
    weights: dict = field(default_factory=dict)
    """The twin's, by step."""
    metrics: dict = field(default_factory=dict)
    evaluated: dict = field(default_factory=dict)
    """The perplexities that the run itself has reported."""
    state: str = "new"


class World:
    def __init__(self, folder, seed, optimizer, tokenizer):
        self.folder, self.random, self.runs, self.exports = folder, random.Random(seed), [], []
        self.optimizer = LION if optimizer == "own" else None
        settings = SETTINGS | {"optimizer": RATES | {"name": optimizer.replace("own", "adam")}}
        self.config = bilm_jax.load_config(tiny.CONFIG, settings)
        options = {"heldout": reference.HELDOUT, "max_vocab": 400}
        bilm_jax.prepare(TEXT, folder / "corpus", tokenizer=tokenizer, **options)
        bilm_jax.prepare(TEXT, folder / "otherwise", tokenizer=tokenizer, nfc=True, **options)
        self.tokenizer = None

    def name(self, kind):
        return self.folder / f"{kind}-{len(list(self.folder.iterdir()))}"

    def prepared_for(self, model, text):
        bilm_jax.prepare(text, corpus := self.name("text"), vocab=model, heldout=reference.HELDOUT)
        return corpus

    def saved_run(self):
        return self.random.choice([run for run in self.runs if tiny.steps(run.path)])

    def begin(self, **call):
        call = {"config": None, "data": self.folder / "corpus", "optimizer": self.optimizer} | call
        run = Subject(self.name("run"), call)

        def record(live):
            run.weights[live.step] = live.model().stored.weights
            run.metrics[live.step, "loss" in live.metrics] = live.metrics

        assert bilm_jax.train(**call, out=self.name("twin"), hooks=[record]).state == "finished"
        self.runs.append(run)
        self.advance(run, call, may_crash=False)
        return run

    def advance(self, run, call, may_crash=True, to_the_end=False):
        last = max(run.weights)
        end = None if to_the_end else self.random.randint(last - 3, last)
        crashes = may_crash and self.random.random() < 0.5

        def compare(live):
            twins = run.metrics[live.step, "loss" in live.metrics]
            for key in ("loss", "mean_loss", "update_norm", "tokens", "heldout_perplexity"):
                assert live.metrics.get(key) == twins.get(key), key
            tiny.assert_same_bits(live.model().stored.weights, run.weights[live.step])
            if "heldout_perplexity" in live.metrics:
                run.evaluated[live.step] = live.metrics["heldout_perplexity"]
            if live.step == end and crashes:
                raise KeyboardInterrupt
            if live.step == end:
                live.stop()

        with contextlib.suppress(KeyboardInterrupt):
            run.state = bilm_jax.train(**call, out=run.path, hooks=[compare]).state

    def train(self):
        self.begin(config=self.config, overrides={"seed": self.random.randrange(99)})

    def resume(self):
        run = self.random.choice([x for x in self.runs if x.state != "finished"] or self.runs)
        bare = {"config": None, "data": run.call["data"], "optimizer": self.optimizer}
        self.advance(run, self.random.choice([run.call, bare]))

    def branch(self, **call):
        parent = self.saved_run()
        step = self.random.choice(tiny.steps(parent.path))
        changes = [{"seed": 7}, {"train.data_offset": 3}, {"optimizer.decay_to": 0.1}, {}]
        overrides = {"train.steps": step + 4} | self.random.choice(changes)
        self.begin(branch_from=parent.path, step=step, overrides=overrides, **call)

    def mix(self):
        other = self.prepared_for(self.saved_run().path, reference.HELDOUT)
        renamed = other.rename(self.name("mixed"))
        self.branch(mix={renamed: 0.25})

    def export(self):
        for format in ("native", "hdf5"):
            model = bilm_jax.load(self.saved_run().path)
            self.exports.append(bilm_jax.export(model, self.name(format), format=format).path)

    def init_from(self):
        """From weights with no softmax, which stay frozen for two steps."""
        self.export()
        source = bilm_jax.load(self.exports[-1]).stored.weights
        data = self.prepared_for(self.exports[-2], TEXT)
        run = self.begin(config=self.config, data=data, init_from=self.exports[-1])
        tiny.assert_same_bits(run.weights[2], source)
        assert all((run.weights[3][name] != x).any() for name, x in source.items())

    def prune(self):
        run = self.saved_run()
        (run.path / "metrics.jsonl").unlink()
        call = run.call | {"overrides": run.call.get("overrides", {}) | {"checkpoint.keep": 1}}
        self.advance(run, call, to_the_end=True)

    def change_the_tokenizer(self):
        other, parent = self.folder / "otherwise", self.saved_run().path
        for call in (
            {"config": None, "data": other, "branch_from": parent},
            {"config": self.config, "data": other, "init_from": parent},
            {"config": self.config, "data": self.folder / "corpus", "mix": {other: 0.1}},
        ):
            with pytest.raises(bilm_jax.BilmError, match=r"tokenizer|is the corpus of --data"):
                bilm_jax.train(**call, out=self.folder / "refused", optimizer=self.optimizer)

    def check(self):
        self.tokenizer = self.tokenizer or Run(self.runs[0].path).tokenizer()
        for run in self.runs:
            assert Run(run.path).tokenizer() == self.tokenizer
            known = {step: x for step, x in run.evaluated.items() if step}
            if known:
                assert min(known, key=known.get) in tiny.steps(run.path)
        for path in self.exports:
            assert bilm_jax.load(path).stored.tokenizer == self.tokenizer


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed, optimizer, tokenizer",
    [
        tiny.in_drills(0, "adagrad", "whitespace"),
        (1, "adam", "sentencepiece"),
        tiny.in_drills(2, "adamw", "words"),
        tiny.in_drills(3, "muon", "sentencepiece"),
        tiny.in_drills(4, "own", "words"),
    ],
)
def test_any_sequence_of_operations_keeps_the_invariants(seed, optimizer, tokenizer, tmp_path):
    world = World(tmp_path, seed, optimizer, tokenizer)
    operations = ["resume", "resume", "branch", "mix", "init_from", "prune", "change_the_tokenizer"]
    world.random.shuffle(operations)
    for operation in ["train", *operations]:
        print(operation)
        getattr(world, operation)()
        world.check()
    for run in world.runs:
        if run.state != "finished":
            world.advance(run, run.call, to_the_end=True)
        assert run.state == "finished"
    world.check()
