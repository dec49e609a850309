"""A Slurm job that saves before its time limit and puts itself back in the queue."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from bilm_jax.errors import BilmError, Exit
from bilm_jax.io.paths import is_remote, locate
from bilm_jax.launch.command import render, require_program, submit
from bilm_jax.launch.job import Flag, Job
from bilm_jax.launch.preflight import check_run

_GPU_OPTION = re.compile(r"--(gpus[-=]|gres=(.*,)?gpu)")


@dataclass(frozen=True, kw_only=True)
class SlurmJob(Job):
    """It runs this installation, which the compute nodes must see, and so needs no internet."""

    nodes: Annotated[int, Flag("N")] = 1
    gpus_per_node: Annotated[int | None, Flag("N")] = None
    task_per: Annotated[Literal["node", "gpu"], Flag()] = "node"
    account: Annotated[str | None, Flag()] = None
    partition: Annotated[str | None, Flag()] = None
    time: Annotated[str | None, Flag("D-HH:MM:SS")] = None
    signal_seconds: Annotated[int, Flag("N", "to save in, before the time limit")] = 180
    setup: Annotated[Sequence[str], Flag("LINE", "a shell line to run first")] = ()
    sbatch: Annotated[Sequence[str], Flag("NAME=VALUE", "any sbatch option")] = ()
    chain: Annotated[bool, Flag(help="submit a new job, where requeueing is forbidden")] = False

    def check(self) -> None:
        if self.task_per == "gpu" and not self.gpus_per_node:
            raise BilmError("--task-per gpu needs --gpus-per-node.")
        devices = self.gpus_per_node and self.nodes * self.gpus_per_node
        check_run(self.train, devices, shares_files=True)

    def describe(self) -> str:
        tasks = self.gpus_per_node if self.task_per == "gpu" else 1
        options = {
            "job-name": f"bilm-{locate(self.train.out).name}",
            "nodes": self.nodes,
            "ntasks-per-node": tasks,
            "gpus-per-node": self.gpus_per_node,
            "account": self.account,
            "partition": self.partition,
            "time": self.time,
            "signal": f"TERM@{self.signal_seconds}",
            "chdir": os.getcwd(),
            "output": str(self._log_folder()).replace("%", "%%") + "/slurm-%j.log",
            "open-mode": "append",
        }
        words = [f"--{name}={value}" for name, value in options.items() if value is not None]
        words += [] if self.chain else ["--requeue"]
        words += [f"--{option.removeprefix('--')}" for option in self.sbatch]
        return render(
            "slurm.sbatch",
            directives="\n".join(map(_directive, words)),
            accelerator="gpu" if any(map(_GPU_OPTION.match, words)) else "",
            setup="\n".join(self.setup),
            tasks_per_node=tasks,
            command=shlex.join([sys.executable, "-m", "bilm_jax", *self.train.arguments()]),
            chain=int(self.chain),
            max_restarts=self.max_restarts,
        )

    def launch(self) -> int:
        script = self.describe()
        require_program("sbatch")
        self._log_folder().mkdir(parents=True, exist_ok=True)
        print(f"{submit(['sbatch'], script)}. Its log will be in {self._log_folder()}.")
        return Exit.DONE

    def _log_folder(self) -> Path:
        return Path.cwd() if is_remote(self.train.out) else Path(locate(self.train.out), "launch")


def _directive(word: str) -> str:
    if "\n" in word or "\r" in word:
        raise BilmError(f"Slurm cannot take a line break in {word!r}.")
    name, equals, value = word.partition("=")
    if re.search(r"""[\s"'\\#]""", value):  # sbatch keeps a space only between quotes
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {name}{equals}{value}"
