"""On one GPU, with no network: checks bfloat16 against float32, times the step's forms, the real
loop and the peers, and trains a model. See python -m benchmarks.gpu --help"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import kernels
from benchmarks.material import Material
from benchmarks.results import Row, add_material_arguments, collect
from benchmarks.turns import Worker, module, steps_per_second
from bilm_jax.config.loading import load_config
from bilm_jax.runs.run import Run

STAGES = ["step", "loop", "pytorch", "plain_jax", "model"]
_LOGGED = 50
_TRACED = 20


class Suite:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.scratch = arguments, scratch
        self.material = Material(arguments.work, arguments.train, arguments.heldout)
        self.corpus = self.material.corpus(arguments.words)
        self.config = load_config(arguments.preset, arguments.set)

    def step(self) -> Iterator[Row]:
        command = self._command("doctor", self.scratch / "doctor", "--json")
        found = json.loads(subprocess.check_output(command))
        for row in found["steps"]:
            yield {"task": f"step alone, {row.pop('form')}"} | row

    def loop(self) -> Iterator[Row]:
        """Five stretches: warming up, plain, with a save, plain, and traced at its end."""
        n = self.arguments.steps
        settings = f"train.steps={5 * n}", f"checkpoint.every_steps={3 * n}", "eval.every_steps=0"
        traced = f"log.profile_steps=[{5 * n - _TRACED + 1}, {5 * n}]"
        run, first_step_s = self._train("loop", *settings, f"log.every_steps={_LOGGED}", traced)
        records = {record["step"]: record for record in run.read_metrics()}

        def seconds(first: int, last: int) -> float:
            return records[last]["elapsed_s"] - records[first]["elapsed_s"]

        step_s, ran = seconds(n, 3 * n) / (2 * n), kernels.read_kernels(Path(run.path))
        plain = [records[step] for step in range(n + _LOGGED, 3 * n + 1, _LOGGED)]
        yield {
            "task": "bilm train",
            "step_ms": 1e3 * step_s,
            "tokens_per_s": self.config.train.tokens_per_step / step_s,
            "tflops_per_s": np.mean([record["tflops_per_s"] for record in plain]),
            "utilisation": np.mean([record["utilisation"] for record in plain]),
            "idle_while_traced": ran
            and 1 - kernels.busy_ms(ran) / (ran[-1].end_ms - ran[0].start_ms),
            "save_costs_s": seconds(3 * n, 5 * n - _LOGGED) - (2 * n - _LOGGED) * step_s,
            "first_step_s": first_step_s,
            "kernels": kernels.longest(ran, _TRACED)[:40],
            "peak_gb": records[3 * n].get("peak_device_gb"),
        }

    def pytorch(self) -> Iterator[Row]:
        yield self._peer("pytorch")

    def plain_jax(self) -> Iterator[Row]:
        yield self._peer("plain_jax")

    def model(self) -> Iterator[Row]:
        epochs = f"train.epochs={self.arguments.epochs}"
        run, _ = self._train("model", epochs, "eval.every_steps=1000", "checkpoint.keep=1")
        records = run.read_metrics()
        minutes = max(record.get("elapsed_s", 0) for record in records) / 60
        yield {"task": "a model", "minutes": minutes, "perplexities": run.perplexities()}

    def _peer(self, name: str) -> Row:
        options = self.material.bilm_tf_options("gpu", self.config, self.arguments.words)
        with Worker(module(f"{name}_train", options, self.corpus)) as peer:
            steps_per_second([peer], 5, 1)
            (rate,) = steps_per_second([peer], 20, 4)
        speed = rate * self.config.train.tokens_per_step
        return {"task": name, "step_ms": 1e3 / rate, "tokens_per_s": speed}

    def _train(self, name: str, *settings: str) -> tuple[Run, float]:
        run, began = Run(self.scratch / name), time.time()
        subprocess.run(
            self._command("train", run.path, *(f"--set={x}" for x in settings)), check=True
        )
        elapsed_s = max(record.get("elapsed_s", 0) for record in run.read_metrics())
        return run, Path(run.metrics).stat().st_mtime - began - elapsed_s

    def _command(self, verb: str, out: object, *flags: str) -> list[Any]:
        command = [sys.executable, "-m", "bilm_jax", verb, self.arguments.preset]
        settings = [f"--set={x}" for x in self.arguments.set]
        return [*command, "--data", self.corpus, "--out", out, *settings, *flags]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add_material_arguments(parser)
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--preset", default="elmo")
    add("--set", action="append", default=[], metavar="KEY=VALUE")
    add("--words", type=int, default=793_471, help="in the vocabulary")
    add("--steps", type=int, default=300, help=f"in a timed stretch; a multiple of {_LOGGED}")
    add("--epochs", type=float, default=10, help="for the model")
    arguments = parser.parse_args()

    def rows(scratch: Path) -> Iterator[Row]:
        os.environ.setdefault("BILM_CACHE", str(scratch / "cache"))
        for stage in arguments.stages:
            yield from getattr(Suite(arguments, scratch), stage)()

    collect(rows, arguments.work / "gpu.json")


if __name__ == "__main__":
    main()
