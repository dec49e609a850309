"""`bilm doctor`."""

import argparse
from dataclasses import asdict

from bilm_jax.cli import arguments as shared
from bilm_jax.cli.train import add_train_arguments, train_options


def add_commands(commands: "shared.Commands") -> None:
    parser = shared.add_command(commands, "doctor", _doctor, "check that a cluster can hold a run")
    add_train_arguments(parser)
    shared.add_json(parser)


def _doctor(arguments: argparse.Namespace) -> None:
    from bilm_jax.training.start.arguments import TrainArguments
    from bilm_jax.training.train import doctor

    found = doctor(TrainArguments(**train_options(arguments)))
    from bilm_jax.planning.network_check import assumed_all_reduce_s, network_warnings
    from bilm_jax.runtime.processes import is_leader

    warnings = network_warnings(found)
    lines = [
        *(
            f"Process {index}, on {host.name}: {host.devices} x {host.device_kind}"
            for index, host in enumerate(found.hosts)
        ),
        f"Every process has written to {arguments.out}, and read what the others wrote.",
        f"All-reduce of the dense gradients ({found.all_reduce_bytes / 1e6:,.1f} MB): "
        f"{found.all_reduce_s * 1e3:,.1f} ms",
        f"Save of a checkpoint ({found.checkpoint_bytes / 1e6:,.1f} MB): {found.save_s:,.1f} s, of "
        f"which training waits for {found.save_pause_s:,.1f} s. Restore: {found.restore_s:,.1f} s",
        *(f"Warning: {warning}" for warning in warnings),
    ]
    if is_leader():
        judgement = {"assumed_all_reduce_s": assumed_all_reduce_s(found), "warnings": warnings}
        shared.show(arguments, asdict(found) | judgement, "\n".join(lines))
