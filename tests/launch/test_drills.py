"""The real Slurm, the real gcloud and the real TPU compiler: `make drills`."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import tiny

pytestmark = pytest.mark.drill


def needs_root_and(*programs):
    if os.geteuid() or not all(map(shutil.which, programs)):
        pytest.skip(f"this needs {', '.join(programs)}, and root for a network namespace")


def test_a_slurm_job_is_signalled_requeued_and_finishes(corpus, tmp_path, record_property):
    needs_root_and("slurmctld", "munged", "ip")
    run = tmp_path / """it's a "run" $HOME"""
    # The run's own limit outlasts Slurm's, whose warning comes 60 to 90 seconds in.
    settings = "train={steps: 100000000, max_minutes: 1.6}", "log.every_steps=50"
    train = tiny.train_arguments(
        corpus, run, *settings, "eval.every_steps=0", "checkpoint.every_steps=0"
    )
    job = "--gpus-per-node=2", "--task-per=gpu", "--time=3", "--signal-seconds=90"
    command = [
        *["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"],
        *(Path(__file__).with_name("slurm_cluster.sh"), tmp_path / "slurm"),
        *(sys.executable, "-m", "bilm_jax", "launch", "slurm", *job, "--", *train),
    ]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert "JobState=COMPLETED" in result.stdout, result.stdout + result.stderr
    assert re.search(r"Restarts=[1-9]", result.stdout)
    log = (run / "launch/slurm-1.log").read_text()
    record_property("log", [line for line in log.splitlines() if "tokens/s" not in line])
    saved = re.search(r"Stopped by a signal; step (\d+) is saved", log)[1]
    assert f"Resuming from step {saved}" in log and "in 2 process" in log and "Finished at" in log


def test_gcloud_accepts_every_argument(bilm, tmp_path):
    """With no account and no network, a command that parses fails only for want of an account."""
    needs_root_and("gcloud")
    slice_ = "--name s --zone us-west4-a --accelerator v5litepod-64 --project p --spot --dry-run"
    train = "-- train elmo --data gs://b/c --out gs://b/r"
    words = shlex.split(bilm("launch", "tpu", *slice_.split(), *train.split()).out)
    starts = [i for i, word in enumerate(words) if word == "gcloud"]
    commands = [words[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
    environment = os.environ | {"CLOUDSDK_CONFIG": str(tmp_path), "HOME": str(tmp_path)}
    environment |= {
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
    }

    def complaint(command):
        run = subprocess.run(
            ["unshare", "--net", *command], env=environment, capture_output=True, text=True
        )
        return run.stderr

    assert len(commands) == 7
    for command in commands:
        assert "active account" in complaint(command), command
    assert "unrecognized arguments" in complaint([*commands[0], "--no-such-flag"])


@pytest.mark.parametrize("target, rows", [("v5e:2x4", 384), ("v5e:8x8", 384), ("v5e:16x16", 8192)])
def test_the_full_step_compiles_for_a_tpu_slice_and_fits(target, rows, record_property):
    if find_spec("libtpu") is None:
        pytest.skip("this needs the tpu extra")
    command = f"-m bilm_jax plan elmo --target {target} --set train.global_batch={rows} --json"
    plan = json.loads(subprocess.check_output([sys.executable, *command.split()]))
    record_property("plan", plan)
    assert plan["fits"] and plan["memory_source"] == "compiler" and plan["collectives"]
    assert plan["time_loops"] == 4  # two layers, each forward and backward
    assert not any(one["in_time_loop"] for one in plan["collectives"])
    assert max(one["largest_array"] for one in plan["collectives"]) < 793_471 * 512 / 10
