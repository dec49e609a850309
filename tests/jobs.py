"""Real jobs of several processes on loopback."""

import psutil

from bilm_jax.launch.local import free_port
from tests import tiny

ENDLESS = (
    "train.steps=1000000",
    "eval.every_steps=0",
    "checkpoint.every_steps=50",
    "log.tensorboard=false",
)


def with_fault(target, when, fault):
    """Python's arguments for a `bilm` in which our function `target` misbehaves."""
    module, owner, name = target.rsplit(".", 2)
    script = f"""
import sys, time
from {module} import {owner}
from bilm_jax.cli.main import main
honest = {owner}.{name}
def faulty(self, *a, **k):
    if {when}:
        {fault}
    return honest(self, *a, **k)
{owner}.{name} = faulty
sys.exit(main())
"""
    return "-c", script


def renumbered(index):
    """Python's arguments for a `bilm` whose `jax.process_index()` is `index`, whatever number the
    coordinator knows it by. On a TPU slice, the hardware settles the first and not the second."""
    script = f"""
import sys
from jax._src.lib import xla_client
from bilm_jax.cli.main import main
make = xla_client.make_cpu_client
xla_client.make_cpu_client = lambda **options: make(**options | {{"node_id": {index}}})
sys.exit(main())
"""
    return "-c", script


def start_by_hand(commands, folder, prefixes=None):
    """One process for each command, with no launcher to end the others when one fails."""
    port, processes = free_port(), []
    for index, command in enumerate(commands):
        environment = {
            "BILM_COORDINATOR": f"127.0.0.1:{port}",
            "BILM_PROCESSES": str(len(commands)),
            "BILM_PROCESS": str(index),
        }
        prefix = (prefixes or {}).get(index, ("-m", "bilm_jax"))
        processes.append(tiny.spawn(command, folder / f"{index}.log", 1, environment, prefix))
    return processes


def launch(processes, command, log, *options, **spawning):
    arguments = ["launch", "local", "--processes", processes, *options, "--", *command]
    return tiny.spawn(arguments, log, **spawning)


def workers(launcher):
    return [child for child in psutil.Process(launcher.pid).children() if child.name() != "tee"]


def wait_for_step(run, step):
    tiny.wait_until(lambda: max(tiny.metrics(run), default=0) >= step)
