"""The package installed as users get it: in an environment of its own, away from the checkout."""

import os
import subprocess
import tempfile
from pathlib import Path

TOP = Path(__file__).parents[1]
PINNED = "--constraint", TOP / "requirements.txt"


def outside_the_checkout():
    """The checkout must not be importable, and the tests' XLA flags may not suit another JAX."""
    ours = "PYTHONPATH", "XLA_FLAGS", "JAX_NUM_CPU_DEVICES", "JAX_COMPILATION_CACHE_DIR"
    unwanted = *ours, "PYTHONDONTWRITEBYTECODE"
    return {name: x for name, x in os.environ.items() if name not in unwanted}


class Installation:
    def __init__(self, python, folder):
        self.programs = folder / "bin"
        self.environment = outside_the_checkout()
        self.environment["PATH"] = f"{self.programs}{os.pathsep}{os.environ['PATH']}"
        folder.parent.mkdir(parents=True, exist_ok=True)
        self._outside = folder.parent
        self.run(python, "-m", "venv", folder)

    def run(self, *command):
        """Returns what the command prints."""
        words = list(map(str, command))
        return subprocess.check_output(words, cwd=self._outside, env=self.environment, text=True)

    def install(self, *arguments):
        self.run("pip", "install", "--quiet", "--no-compile", *arguments)

    def install_wheel(self, *arguments):
        """Builds the checkout's wheel, and installs it in place of any earlier one."""
        with tempfile.TemporaryDirectory() as scratch:
            self.run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, TOP)
            (wheel,) = Path(scratch).glob("*.whl")
            self.install("--force-reinstall", "--no-deps", wheel)
            self.install(wheel, *arguments)
