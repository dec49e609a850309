"""The package as users get it, with whatever versions pip chooses today: `make drills`."""

import json
import shutil
import subprocess
import sys

import pytest

from tests import reference, tiny
from tests.installation import PINNED, TOP, Installation
from tests.test_tutorial import follow_tutorial

pytestmark = pytest.mark.drill


def find_python(version):
    found = shutil.which(f"python{version}")
    if not found or subprocess.run([found, "-V"], capture_output=True).returncode:
        pytest.skip(f"this needs python{version} on PATH")
    return found


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("version", ["3.11", "3.13"])
def test_an_unconstrained_installation_trains(version, source, corpus, tmp_path, record_property):
    installed = Installation(find_python(version), tmp_path / "venv")
    installed.environment["BILM_CACHE"] = str(tmp_path / "cache")
    installed.environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # for speed
    if source == "wheel":
        installed.install_wheel()
    else:
        installed.install(f"git+{TOP.as_uri()}")
    versions = installed.run("pip", "list", "--format=freeze").split()
    record_property("versions", [x for x in versions if x.startswith(("jax=", "flax="))])

    train = tiny.train_arguments(corpus, tmp_path / "run")
    launch = "bilm", "launch", "local", "--processes=2", "--max-restarts=0", "--"
    for steps in (10, 20):  # the second start meets whatever the first has cached
        installed.run(*launch, *train, f"--set=train.steps={steps}")
    perplexity = tiny.metrics(tmp_path / "run", "heldout_perplexity")
    assert perplexity[20] < perplexity[10]
    result = json.loads(installed.run("bilm", "eval", "run", reference.HELDOUT, "--json"))
    assert result["perplexity"] == pytest.approx(perplexity[20], rel=1e-4)
    shutil.rmtree(tmp_path / "venv")  # it takes over a gigabyte


def test_the_tutorial_works_with_the_pinned_versions(tmp_path, record_property, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    installed = Installation(sys.executable, tmp_path / "venv")
    installed.install_wheel(*PINNED, "sotu")
    (work := tmp_path / "work").mkdir()
    record_property("tutorial", follow_tutorial(installed.programs, work))
    embed = "embed", "work/model", reference.HELDOUT, "--out=vectors.hdf5"
    assert "9 lines" in installed.run("bilm", *embed)
    train = "train", "demo", "--data=work/corpus", "--out=new"
    assert "srun" in installed.run("bilm", "launch", "slurm", "--dry-run", "--", *train)


def test_pip_can_install_the_package_beside_flair(tmp_path):
    """Through `transformers`, it holds `huggingface_hub` below 1.0."""
    installed = Installation(sys.executable, tmp_path / "venv")
    installed.install("--upgrade", "pip")  # for a dry run that downloads only metadata
    wanted = f"{TOP}[transformers]", "flair>=0.15", "torch==2.13.0"
    installed.install("--dry-run", "--report=report.json", *wanted)
    chosen = json.loads((tmp_path / "report.json").read_text())["install"]
    assert {"bilm-jax", "flair"} < {package["metadata"]["name"] for package in chosen}
