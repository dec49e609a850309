"""What the launchers submit, run or read as the scheduler would."""

import os
import shlex
import subprocess
import sys

import pytest
import yaml

from tests.launch.commands import NASTY, PODS, TRAIN, assert_arrived

pytestmark = pytest.mark.usefixtures("corpus_in_bucket")


def test_local_dry_run(bilm):
    lines = bilm("launch", "local", "--processes", 4, "--dry-run", *TRAIN).out.splitlines()
    words = shlex.split(lines[2])
    assert len(lines) == 4 and "BILM_PROCESS=2" in words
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
    variables = "$SITE $BILM_COORDINATOR $BILM_ACCELERATOR $SRUN_CPUS_PER_TASK"
    record = f'printf "%s\\n" "{variables}" "$BILM_LOCAL_DEVICES" "$@" >{tmp_path}/seen'
    monkeypatch.setattr(sys, "executable", program("the python", f"{record}; exit {code}"))
    program("srun", 'shift; SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_NTASKS=2 exec "$@"')
    for name in ("scontrol", "sbatch"):
        program(name, f'[ "$1" = show ] && printf "node1\\nnode2\\n" || echo {name} "$@"')
    site = "--account", "lab x", "--gpus-per-node", 2, "--setup", "export SITE=ready"
    script = bilm("launch", "slurm", "--dry-run", *site, *options, *TRAIN).out
    assert '#SBATCH --account="lab x"\n' in script and "#SBATCH --signal=TERM@180\n" in script

    job = os.environ | {"SLURM_JOB_ID": "9", "SLURM_JOB_NUM_NODES": "2"} | environment
    job["SLURM_CPUS_PER_TASK"] = "32"
    result = subprocess.run([program("job", script)], env=job, capture_output=True, text=True)
    assert result.returncode == code
    assert result.stdout.startswith(then) and bool(result.stdout) == bool(then)
    seen = (tmp_path / "seen").read_text().splitlines()
    assert seen[:2] == ["ready node1:12009 gpu 32", devices]
    assert_arrived(seen[4:])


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

    options = "--hosts", 4, "--volume", "claim:/mnt", "--env", f"NOTE={NASTY}", "--queue", "lab"
    options += "--cpu", 32, "--memory", "200Gi", "--secret", "token", "--secret", "key:/keys"
    jobset = yaml.safe_load(bilm(*PODS, "--dry-run", *options, *hardware, *TRAIN).out)
    spec, on_tpus = jobset["spec"], "--tpu" in hardware
    assert_all_fields_known(spec, JobsetV1alpha2JobSetSpec.from_dict(spec).to_dict())
    assert jobset["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "lab"}
    annotations = jobset["metadata"].get("annotations", {})
    assert ("alpha.jobset.sigs.k8s.io/exclusive-topology" in annotations) == on_tpus

    job = spec["replicatedJobs"][0]["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    requests = {"cpu": "32", "memory": "200Gi"}
    assert job["completions"] == 4
    assert container["resources"] == {"limits": limits, "requests": requests}
    assert container["envFrom"] == [{"secretRef": {"name": "token"}}]
    assert [x["mountPath"] for x in container["volumeMounts"]] == ["/dev/shm", "/mnt", "/keys"]
    variables = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert variables["BILM_ACCELERATOR"] == ("tpu" if on_tpus else "gpu")
    assert variables["NOTE"] == NASTY.replace("$", "$$")
    assert not any("$" in argument.replace("$$", "") for argument in container["args"])
    assert_arrived([argument.replace("$$", "$") for argument in container["args"]])
