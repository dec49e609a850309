"""What the image installs. No test builds it."""

import re
import tomllib

from packaging.requirements import Requirement

from bilm_jax.io.paths import bundled

DOCKERFILE = (bundled("launch") / "Dockerfile").read_text()
TOP = bundled("launch").parent


def test_the_image_has_every_tracker_at_its_tested_version():
    (extras,) = re.findall(
        r'--constraint requirements.txt "\.\[\$\{ACCELERATOR\},(.*)\]"', DOCKERFILE
    )
    assert extras.split(",") == ["wandb", "mlflow"]
    project = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]
    pinned = re.findall(r"^([\w.-]+)==", (TOP / "requirements.txt").read_text(), re.MULTILINE)
    for extra in ("cuda", "cuda12", "tpu", *extras.split(",")):
        for line in project["optional-dependencies"][extra]:
            assert Requirement(line).name in pinned


def test_the_image_has_what_nccl_loads_for_rdma():
    (packages,) = re.findall(r"apt-get install (.*)", DOCKERFILE)
    assert {"libibverbs1", "ibverbs-providers"} <= set(packages.split())
