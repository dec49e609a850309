"""What the image installs. No test builds it."""

import re
import tomllib

from packaging.requirements import Requirement

from bilm_jax.io.paths import bundled

DOCKERFILE = (bundled("launch") / "Dockerfile").read_text()
TOP = bundled("launch").parent


def test_the_image_has_every_extra_at_its_tested_version():
    (extras,) = re.findall(
        r'--constraint requirements.txt "\.\[\$\{ACCELERATOR\},(.*)\]"', DOCKERFILE
    )
    project = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]
    pinned = re.findall(r"^([\w.-]+)==", (TOP / "requirements.txt").read_text(), re.MULTILINE)
    for extra in ("cuda", "cuda12", "tpu", *extras.split(",")):
        for line in project["optional-dependencies"][extra]:
            assert Requirement(line).name in pinned
