"""What the launchers submit, run or read as the scheduler would."""

import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from bilm_jax.cli.main import make_parser
from bilm_jax.config.loading import load_config
from bilm_jax.launch import tpu
from tests import tiny

NASTY = """a b 'c' "d" $HOME $(id) `id` \\ #; é"""
TRAIN = [
    "--",
    "train",
    tiny.CONFIG,
    "--data",
    f"gs://b/{NASTY}",
    "--out",
    "gs://b/run",
    "--set",
    "seed=7",
]
TPU = ["launch", "tpu", "--name", "slice", "--zone", "z", "--accelerator", "v5litepod-16", "--spot"]


def assert_arrived(arguments):
    parsed = make_parser().parse_args(arguments)
    assert parsed.data == f"gs://b/{NASTY}"
    assert load_config(parsed.config, parsed.set) == load_config(str(tiny.CONFIG), ["seed=7"])


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def make(name, script):
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
        return str(tmp_path / name)

    return make


def test_local_dry_run(bilm):
    lines = bilm("launch", "local", "--processes", 3, "--dry-run", *TRAIN).out.splitlines()
    words = shlex.split(lines[2])
    assert len(lines) == 3 and "BILM_PROCESS=2" in words
    assert_arrived(words[words.index("train") :])


@pytest.mark.parametrize(
    "options, code, environment, then, devices",
    [
        ([], 0, {}, "", ""),
        ([], 75, {"CUDA_VISIBLE_DEVICES": "0,1"}, "scontrol requeue 9", ""),
        (["--chain"], 1, {}, "sbatch --dependency=afterany:9", ""),
        ([], 75, {"SLURM_RESTART_COUNT": "50"}, "", ""),
        (["--task-per", "gpu"], 2, {"CUDA_VISIBLE_DEVICES": "0,1"}, "", "1"),
        (["--task-per", "gpu"], 3, {"CUDA_VISIBLE_DEVICES": "5"}, "", ""),
        ([], 130, {}, "", ""),
    ],
)
def test_the_slurm_script(
    bilm, program, tmp_path, monkeypatch, options, code, environment, then, devices
):
    record = f'printf "%s\\n" "$SITE $BILM_COORDINATOR" "$BILM_LOCAL_DEVICES" "$@" >{tmp_path}/seen'
    monkeypatch.setattr(sys, "executable", program("the python", f"{record}; exit {code}"))
    program("srun", 'shift; SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_NTASKS=2 exec "$@"')
    for name in ("scontrol", "sbatch"):
        program(name, f'[ "$1" = show ] && printf "node1\\nnode2\\n" || echo {name} "$@"')
    site = "--account", "lab x", "--gpus-per-node", 2, "--setup", "export SITE=ready"
    script = bilm("launch", "slurm", "--dry-run", *site, *options, *TRAIN).out
    assert '#SBATCH --account="lab x"\n' in script and "#SBATCH --signal=TERM@180\n" in script

    job = os.environ | {"SLURM_JOB_ID": "9", "SLURM_JOB_NUM_NODES": "2"} | environment
    result = subprocess.run([program("job", script)], env=job, capture_output=True, text=True)
    assert result.returncode == code
    assert result.stdout.startswith(then) and bool(result.stdout) == bool(then)
    seen = (tmp_path / "seen").read_text().splitlines()
    assert seen[:2] == ["ready node1:12009", devices]
    assert_arrived(seen[4:])


@pytest.fixture
def cloud(program, tmp_path, monkeypatch):
    program("gcloud", f'exec {sys.executable} {Path(__file__).with_name("fake_gcloud.py")} "$@"')
    monkeypatch.setenv("FAKE_CLOUD", str(tmp_path))
    monkeypatch.setattr(tpu, "POLL_S", 0.2)
    return tmp_path


@pytest.mark.parametrize(
    "plan, code, creations", [("preempted 1 0", 0, 2), ("3 0", 3, 1), ("1 1 1 0", 1, 1)]
)
def test_a_tpu_slice_is_replaced_when_preempted_and_always_deleted(
    bilm, cloud, plan, code, creations
):
    (cloud / "plan").write_text(plan)
    assert bilm(*TPU, "--max-restarts", 2, *TRAIN).code == code
    actions = [json.loads(line)[3] for line in (cloud / "calls").read_text().splitlines()]
    assert actions.count("create") == actions.count("delete") == creations
    assert not (cloud / "slice").exists() and (cloud / "plan").read_text() == ("0" if code else "")
    assert_arrived(json.loads((cloud / "arguments").read_text())[2:])
    with tarfile.open(cloud / "bundle.tar.gz") as bundle:
        assert {"bilm_jax/training/step.py", "configs/elmo.yaml"} <= set(bundle.getnames())
        assert re.match(rb"jax\[tpu\]==\d", bundle.extractfile("requirements.txt").read())


def test_someone_elses_slice_is_left_alone(bilm, cloud):
    (cloud / "slice").mkdir()
    (cloud / "slice/state").write_text("READY")
    (cloud / "slice/label").write_text("")
    bilm(*TPU, *TRAIN).refuses("exists")
    assert (cloud / "slice").exists()


def assert_all_fields_known(written, parsed):
    if isinstance(written, dict):
        for key, value in written.items():
            assert key in parsed, key
            assert_all_fields_known(value, parsed[key])
    elif isinstance(written, list):
        for pair in zip(written, parsed, strict=True):
            assert_all_fields_known(*pair)


@pytest.mark.parametrize(
    "hardware, limits",
    [
        (["--gpus-per-host", 8], {"nvidia.com/gpu": "8"}),
        (["--tpu", "tpu-v5-lite-podslice:4x4"], {"google.com/tpu": "4"}),
    ],
)
def test_the_jobset_fits_its_published_schema(bilm, hardware, limits):
    # These models are generated from JobSet's and Kubernetes' OpenAPI documents.
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSetSpec

    options = "--name", "elmo", "--image", "i", "--hosts", 4, "--volume", "claim:/mnt", *hardware
    spec = yaml.safe_load(bilm("launch", "kubernetes", "--dry-run", *options, *TRAIN).out)["spec"]
    assert_all_fields_known(spec, JobsetV1alpha2JobSetSpec.from_dict(spec).to_dict())
    job = spec["replicatedJobs"][0]["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    assert job["completions"] == 4 and container["resources"]["limits"] == limits
    assert not any("$" in argument.replace("$$", "") for argument in container["args"])
    assert_arrived([argument.replace("$$", "$") for argument in container["args"]])


def test_launching_mistakes(bilm):
    local = "--", "train", "mini", "--data", "c", "--out", "r"
    bilm(*TPU, "--dry-run", *local).refuses("must be on gs://")
    pods = "launch", "kubernetes", "--dry-run", "--name", "a", "--image", "i"
    bilm(*pods, "--gpus-per-host", 1, *local).refuses("vanish with the pod")
    bilm(*pods, "--tpu", "x:8x8", *TRAIN).refuses("--hosts 16")
    bilm("launch", "slurm", "--dry-run", *local, "--set", "sead=1").refuses("'seed'")
    bilm("launch", "slurm", "--dry-run", "--account", "a\nreboot", *local).refuses("line break")
    bilm("launch", "local", "--processes", 1, "--", "eval").refuses("-- train")
