"""The package as users get it, away from the checkout: `make drills`."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import reference

pytestmark = pytest.mark.drill
TOP = Path(__file__).parents[1]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_prepares_trains_exports_and_embeds(source, tmp_path):
    def run(*command):
        return subprocess.check_output(list(map(str, command)), cwd=tmp_path, text=True)

    run(sys.executable, "-m", "venv", "venv")
    pip, bilm, package = (
        tmp_path / "venv/bin/pip",
        tmp_path / "venv/bin/bilm",
        f"git+{TOP.as_uri()}",
    )
    if source == "wheel":
        run(pip, "wheel", "--no-deps", TOP)
        (package,) = tmp_path.glob("*.whl")
    run(pip, "install", "--no-compile", "--constraint", TOP / "requirements.txt", package)
    run(bilm, "prepare", reference.FOLDER / "train.txt", "--out", "corpus")
    settings = "train.steps=2", "train.global_batch=4", "softmax.negatives=20"
    run(
        bilm, "train", "demo", "--data", "corpus", "--out", "run", *(f"--set={x}" for x in settings)
    )
    run(bilm, "export", "run", "--out", "export")
    assert "9 lines" in run(bilm, "embed", "export", reference.HELDOUT, "--out", "vectors.hdf5")
    train = "train", "demo", "--data=corpus", "--out=new", f"--set={settings[-1]}"
    assert "srun" in run(bilm, "launch", "slurm", "--dry-run", "--", *train)
