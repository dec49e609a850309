"""The script that `launch slurm` submits, run as Slurm would run it."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests import tiny
from tests.launch.commands import DATA, RUN, SETTINGS, TRAIN, assert_arrived

pytestmark = pytest.mark.usefixtures("corpus_in_bucket")
SLURM = ["launch", "slurm", "--dry-run"]
# srun(1): a step inherits sbatch's --export=NONE, unless it is given --export=ALL.
SRUN = """
[ "$SLURM_EXPORT_ENV" = NONE ] && clean=(env -i)
while [[ $1 == --* ]]; do
  [ "$1" = --export=ALL ] && clean=()
  shift
done
exec "${clean[@]}" env SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_NTASKS=2 "$@"
"""


@pytest.fixture
def run_job(program, tmp_path, monkeypatch):
    """Runs a script, with a Python that records its call. Returns the result and that record."""
    variables = "$SITE $BILM_COORDINATOR $BILM_ACCELERATOR $SRUN_CPUS_PER_TASK"
    record = f'printf "%s\\n" "{variables}" "$BILM_LOCAL_DEVICES" "$SLURM_CPU_BIND" "$@"'
    python = program("the python", f"{record} >{tmp_path}/seen; exit $(<{tmp_path}/code)")
    monkeypatch.setattr(sys, "executable", python)
    program("srun", SRUN)
    for name in ("scontrol", "sbatch"):
        program(name, f'[ "$1" = show ] && printf "node1\\nnode2\\n" || echo {name} "$@"')

    def run(script, code=0, environment=(), arguments=()):
        (tmp_path / "code").write_text(str(code))
        job = os.environ | {"SLURM_JOB_ID": "9", "SLURM_JOB_NUM_NODES": "2"} | dict(environment)
        command = [program("job", script), *arguments]
        result = subprocess.run(command, env=job, capture_output=True, text=True)
        return result, (tmp_path / "seen").read_text().splitlines()

    return run


def directives(result):
    assert result.code == 0, result.err
    return set(re.findall(r"^#SBATCH --(.*)", result.out, re.MULTILINE))


@pytest.mark.parametrize(
    "options, code, environment, then, devices",
    [
        ([], 0, {}, "", ""),
        ([], 0, {"SLURM_EXPORT_ENV": "NONE"}, "", ""),
        ([], 75, {"CUDA_VISIBLE_DEVICES": "0,1"}, "scontrol requeue 9", ""),
        (["--chain"], 1, {}, "sbatch --dependency=afterany:9", ""),
        ([], 75, {"SLURM_RESTART_COUNT": "50"}, "", ""),
        (["--task-per", "gpu"], 2, {"CUDA_VISIBLE_DEVICES": "0,1"}, "", "1"),
        (["--task-per", "gpu"], 3, {"CUDA_VISIBLE_DEVICES": "5"}, "", ""),
        ([], 4, {}, "", ""),
        ([], 130, {}, "", ""),
    ],
)
def test_the_slurm_script(bilm, run_job, options, code, environment, then, devices):
    site = "--account", "lab x", "--gpus-per-node", 2, "--setup", "export SITE=ready"
    printed = bilm(*SLURM, *site, *options, *TRAIN)
    assert {'account="lab x"', "signal=TERM@180"} <= directives(printed)
    result, seen = run_job(printed.out, code, environment | {"SLURM_CPUS_PER_TASK": "32"})
    assert result.returncode == code
    assert result.stdout.startswith(then) and bool(result.stdout) == bool(then)
    assert seen[:2] == ["ready node1:12009 gpu 32", devices]
    assert_arrived(seen[5:])


def test_a_chain_counts_its_jobs_without_the_environment(bilm, run_job):
    """Under --export=NONE, a variable would not reach the next job."""
    setup = "--setup", "export SITE=$#"  # a sourced script would see the arguments
    script = bilm(*SLURM, "--chain", "--max-restarts", 2, *setup, *TRAIN).out
    submitted = []
    for _ in range(3):
        arguments = submitted[-1][3:] if submitted else []
        result, seen = run_job(script, 1, arguments=arguments)
        submitted.append(result.stdout.split())
        assert seen[0].startswith("0 ")
    assert list(map(bool, submitted)) == [True, True, False]
    assert "after 2 restarts" in result.stderr


@pytest.mark.parametrize(
    "own, added",
    [
        ([], {"exclusive", "mem=0"}),
        (["mem=200G"], {"exclusive"}),
        (["--mem-per-gpu=20G"], {"exclusive"}),
        (["exclusive"], {"mem=0"}),
        (["cpus-per-task=8"], set()),
        (["cpus-per-gpu=8", "mem=64G"], set()),
        (["oversubscribe"], set()),
    ],
)
def test_a_job_asks_for_whole_nodes_unless_told_otherwise(bilm, run_job, own, added):
    printed = bilm(*SLURM, *(f"--sbatch={option}" for option in own), *TRAIN)
    given = {option.removeprefix("--") for option in own}
    resources = {x for x in directives(printed) if re.match("exclusive|mem|cpus|oversub", x)}
    assert resources == added | given
    assert run_job(printed.out)[1][2] == ("none" if added else "")


# As sinfo(1) prints partition, CPUs, memory and generic resources. A star marks the default.
NODES = """main*|96|768000|gpu:h100:8(S:0-1),shard:64
main*|64|256000|(null)
mixed|96|768000|gpu:h100:8(S:0-1)
mixed|32|256000|gpu:4"""


@pytest.mark.parametrize(
    "options, expected",
    [
        ("--gpus-per-node 8", {"exclusive", "mem=0"}),
        ("--gpus-per-node 1", {"cpus-per-gpu=12", "mem-per-gpu=96000M"}),
        ("--sbatch gres=gpu:2", {"cpus-per-gpu=12", "mem-per-gpu=96000M"}),
        ("--gpus-per-node 1 --sbatch mem=9G", {"cpus-per-gpu=12", "mem=9G"}),
        ("--gpus-per-node 1 --sbatch exclusive", {"exclusive", "mem=0"}),
        ("--gpus-per-node 4 --partition mixed", {"cpus-per-gpu=8", "mem-per-gpu=64000M"}),
        ("--gpus-per-node 16", set()),
    ],
)
def test_a_job_holds_no_gpu_that_it_does_not_use(bilm, program, options, expected):
    program("sinfo", f'wanted=${{4#--partition=}}; grep "^$wanted" <<END\n{NODES}\nEND')
    printed = bilm(*SLURM, *options.split(), *TRAIN)
    assert {x for x in directives(printed) if re.match("exclusive|mem|cpus", x)} == expected


def test_a_job_inherits_nothing_from_the_job_that_submits_it(
    bilm, program, run_job, tmp_path, monkeypatch
):
    inherited = {"SLURM_CPU_BIND": "mask_cpu:0x1", "SRUN_CPUS_PER_TASK": "1", "SLURM_CONF": "here"}
    program("sbatch", f"env | grep -E '^(SLURM|SRUN)_' >{tmp_path}/variables")
    run_job(bilm(*SLURM, "--chain", *TRAIN).out, 1, inherited)
    assert (tmp_path / "variables").read_text() == "SLURM_CONF=here\n"

    (tmp_path / "variables").unlink()
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    assert bilm("launch", "slurm", *TRAIN).code == 0
    assert (tmp_path / "variables").read_text() == "SLURM_CONF=here\n"


@pytest.mark.parametrize("gpus, tasks", [("8", 8), ("h100:8", 8), ("a100_3g.20gb:3,v100:1", 4)])
def test_gpus_may_have_a_type(bilm, gpus, tasks):
    printed = bilm(*SLURM, "--gpus-per-node", gpus, "--task-per", "gpu", *TRAIN)
    assert {f"gpus-per-node={gpus}", f"ntasks-per-node={tasks}"} <= directives(printed)
    assert "export BILM_ACCELERATOR=gpu\n" in printed.out


@pytest.mark.parametrize("limit", ["4", "3:01", "0:03:01", "1-0", "0-0:4", "2-00:00:00", "0"])
def test_every_spelling_of_a_time_limit(bilm, limit):
    assert f"time={limit}" in directives(bilm(*SLURM, "--time", limit, *TRAIN))


@pytest.mark.parametrize("plugin", [None, object()])
def test_a_python_without_a_gpu_plugin_is_pointed_out(bilm, monkeypatch, plugin):
    monkeypatch.setattr("bilm_jax.launch.slurm.find_spec", lambda name: plugin)
    assert ("`cuda` extra" in bilm(*SLURM, "--gpus-per-node", 8, *TRAIN).err) == (plugin is None)
    assert "`cuda` extra" not in bilm(*SLURM, *TRAIN).err


def test_an_edit_of_the_config_does_not_reach_a_submitted_job(bilm, run_job, tmp_path):
    config = tmp_path / "config.yaml"
    shutil.copy(tiny.CONFIG, config)
    script = bilm(*SLURM, "--", *tiny.train_arguments(DATA, RUN, *SETTINGS, config=config)).out
    config.write_text("base: mini")
    assert_arrived(run_job(script)[1][5:])
