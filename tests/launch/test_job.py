"""The flags that each scheduler declares."""

import re
import subprocess
import sys

import pytest

COMMON = "help max-restarts dry-run skip-path-checks"
FLAGS = {
    "local": "processes devices-per-process",
    "slurm": """nodes gpus-per-node task-per account partition time signal-seconds setup sbatch
        chain""",
    "tpu": """name zone accelerator project runtime spot reserved queued existing service-account
        network subnetwork internal-ips tunnel-through-iap maintenance-notice env detach""",
    "kubernetes": """name image hosts namespace service-account volume queue cpu memory env secret
        gpus-per-host tpu pod-patch""",
}


@pytest.mark.parametrize("scheduler", FLAGS)
def test_a_scheduler_keeps_its_flags(bilm, capsys, scheduler):
    with pytest.raises(SystemExit):
        bilm("launch", scheduler, "--help")
    listed = re.findall(r"^  (?:-h, )?--([\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert set(listed) == {*FLAGS[scheduler].split(), *COMMON.split()}


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("local --processes 0", "above 0"),
        ("slurm --task-per core", "invalid choice"),
        ("tpu --name n --zone z", "required: --accelerator"),
    ],
)
def test_a_flag_is_checked_against_its_type(bilm, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        bilm("launch", *arguments.split(), "--", "train")
    assert message in capsys.readouterr().err


def test_help_imports_no_scheduler():
    script = """
import sys
from bilm_jax.cli.main import make_parser
make_parser().print_help()
assert not [name for name in sys.modules if name.startswith("bilm_jax.launch")]
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "launch" in result.stdout
