"""Counting this host's GPUs without JAX, which would take their memory."""

import glob
import itertools
import os
import shutil
import subprocess

from bilm_jax.errors import BilmError

_DEVICE_FILES = "/dev/nvidia[0-9]*"


def usable_gpus() -> int:
    """The NVIDIA GPUs that a job would see. `JAX_PLATFORMS=cpu` asks for none."""
    platforms = os.environ.get("JAX_PLATFORMS")
    if platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return _installed_gpus()
    # CUDA reads the list as far as the first entry that names no device, such as -1.
    named = list(itertools.takewhile(lambda x: x and x[0] != "-", visible.split(",")))
    return min(len(named), _installed_gpus()) if named else 0


def _installed_gpus() -> int:
    device_files = len(glob.glob(_DEVICE_FILES))
    if shutil.which("nvidia-smi") is None:
        return device_files
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
    if listing.returncode and device_files:
        complaint = (listing.stdout + listing.stderr).strip()
        raise BilmError(
            f"This host has GPUs, but their driver does not work: {complaint} To train on the CPU, "
            "set JAX_PLATFORMS=cpu."
        )
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
