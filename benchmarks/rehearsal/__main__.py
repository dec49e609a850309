"""The benchmark's run in small, in an accelerator's arithmetic, on CPUs: make rehearsal

It installs a wheel, and takes the commands of docs/benchmark.md through a small archive of real
text, on 2 processes of 4 devices. It kills the job once. It fails unless the test perplexity is
within 2% of the same run's in float32 on one device.
"""

import argparse
import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from benchmarks.rehearsal.archive import read_sentences, write_benchmark
from bilm_jax.corpus.store import open_corpus
from bilm_jax.runs.run import Run
from tests import quick_compiles
from tests.file_server import FileServer
from tests.installation import PINNED, TOP, Installation

TOLERANCE = 0.02
MOST_OF_UNIGRAM = 0.6  # a model that has learned less would agree in any arithmetic
STEPS = 240
# The rates are near those of docs/recipes.md's rule, for this width and batch. The window is short
# because a CPU takes minutes to compile the LSTM unrolled over 20 positions.
SMALL = (
    "model.encoder={max_characters: 16, filters: [[1, 8], [2, 16], [3, 16], [4, 24]]}",
    "model.lstm={cells: 96, dim: 32}",
    "softmax={negatives: 128, block_rows: 24}",
    "optimizer={learning_rate: 0.025, table_learning_rate: 0.066, warmup_steps: 10}",
    f"train={{steps: {STEPS}, global_batch: 192, unroll: 6}}",
    "log.every_steps=10",
    f"eval.every_steps={STEPS}",
    f"checkpoint.every_steps={STEPS // 3}",
)
LAUNCH = "launch", "local", "--processes=2", "--devices-per-process=4", "--max-restarts=0", "--"


def documented_commands() -> dict[str, list[str]]:
    """The arguments of each `bilm` command in the page's first block, by the command's name."""
    block = re.findall(r"^```sh\n(.*?)^```", (TOP / "docs/benchmark.md").read_text(), re.M | re.S)
    commands = [shlex.split(x, comments=True) for x in re.findall(r"^bilm (.*)", block[0], re.M)]
    return {arguments[0]: arguments for arguments in commands}


@dataclass(frozen=True)
class Shell:
    """Runs the installed `bilm` in a folder."""

    folder: Path
    environment: dict[str, str]

    def start(self, *arguments: str, devices: int = 1) -> subprocess.Popen[str]:
        print(f"\n$ bilm {shlex.join(arguments)}", flush=True)
        environment = self.environment | {"JAX_NUM_CPU_DEVICES": str(devices)}
        return subprocess.Popen(
            ["bilm", *arguments],
            cwd=self.folder,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments: str, devices: int = 1) -> str:
        with self.start(*arguments, devices=devices) as process:
            printed, _ = process.communicate()
        print(printed, end="", flush=True)
        require(process.returncode == 0, f"The command ended with code {process.returncode}.")
        return printed


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(f"The rehearsal failed. {problem}")


def option(arguments: list[str], name: str) -> str:
    return arguments[arguments.index(name) + 1]


def kill_after_a_save(launcher: subprocess.Popen[str], run: Run) -> int:
    """Kills the whole job some steps past a checkpoint, as a lost node would. Returns that step."""

    def is_past_a_save() -> bool:
        saved = run.steps()
        return bool(saved) and run.read_metrics()[-1]["step"] > saved[-1]

    while not is_past_a_save():
        require(launcher.poll() is None, "The job ended before it could be killed.")
        time.sleep(0.2)
    processes = psutil.Process(launcher.pid).children(recursive=True)
    launcher.kill()
    for process in processes:
        process.kill()
    launcher.communicate()
    psutil.wait_procs(processes, timeout=10)
    return run.steps()[-1]


def rehearse(shell: Shell, emulate: str, seed: int) -> dict[str, float]:
    """Returns the perplexities."""
    commands = documented_commands()
    require(list(commands) == ["prepare", "plan", "train", "eval", "export"], "The page changed.")
    small = [f"--set={setting}" for setting in (*SMALL, f"seed={seed}")]
    emulated = [*small, f"--set=cluster.emulate={emulate}"]
    out = option(commands["train"], "--out")
    run = Run(shell.folder / out)

    def test_perplexity(model: str) -> float:
        arguments = [model if word == out else word for word in commands["eval"]]
        return float(json.loads(shell.run(*arguments, "--json"))["perplexity"])

    shell.run(*commands["prepare"])
    shell.run(*commands["plan"], *small, devices=8)
    job = [*LAUNCH, *commands["train"], *emulated]
    saved = kill_after_a_save(shell.start(*job), run)
    before = [record for record in run.read_metrics() if record["step"] <= saved]
    shell.run(*job)
    require(run.read_metrics()[: len(before)] == before, "The job started again from nothing.")
    require(saved < run.steps()[-1] == STEPS, "The job did not reach its last step.")
    perplexity = test_perplexity(out)
    shell.run(*commands["export"])
    exported = test_perplexity(option(commands["export"], "--out"))
    require(exported == perplexity, "The export does not score as the run does.")

    shell.run(*commands["train"], *small, "--set=train.precision=float32", f"--out={out}-float32")
    corpus = open_corpus(shell.folder / option(commands["prepare"], "--out"))
    return {
        "emulated": perplexity,
        "float32": test_perplexity(f"{out}-float32"),
        "unigram": corpus.unigram_perplexity(),
        "validation": run.read_metrics()[-1]["heldout_perplexity"],
    }


def set_up(work: Path, text: str | None, stack: contextlib.ExitStack) -> Shell:
    """Installs the wheel, and points its `benchmark:lm1b` to a server on loopback."""
    installed = Installation(sys.executable, work / "venv")
    installed.install_wheel(*PINNED)
    folder = work / "node"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    server = stack.enter_context(FileServer(folder / "served"))
    (recipe,) = (work / "venv").glob("lib/*/site-packages/bilm_jax/_bundled/data/lm1b.yaml")
    recipe.write_text(yaml.dump(write_benchmark(read_sentences(text), server.folder, server.url)))
    variables = {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": quick_compiles.XLA_FLAGS,
        "BILM_CACHE": str(folder / "cache"),
        "no_proxy": "127.0.0.1",
    }
    return Shell(folder, installed.environment | variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", choices=["gpu", "tpu"], default="gpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--text", help="tokenized, a sentence a line (default: the demo's text)")
    parser.add_argument("--work", type=Path, help="keeps the runs, and the environment for reuse")
    given = parser.parse_args()
    with contextlib.ExitStack() as stack:
        work = given.work or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        found = rehearse(set_up(work.resolve(), given.text, stack), given.emulate, given.seed)
    difference = found["emulated"] / found["float32"] - 1
    print(
        f"\nTest perplexity, seed {given.seed}: {found['emulated']:.2f} in a "
        f"{given.emulate.upper()}'s arithmetic on 8 devices, and {found['float32']:.2f} in float32 "
        f"on one ({difference:+.2%}).\nValidation perplexity: {found['validation']:.2f}, where "
        f"word counts alone give {found['unigram']:.2f}."
    )
    require(abs(difference) <= TOLERANCE, f"They differ by more than {TOLERANCE:.0%}.")
    require(found["validation"] < MOST_OF_UNIGRAM * found["unigram"], "It learned too little.")


if __name__ == "__main__":
    main()
