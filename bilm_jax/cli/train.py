"""`bilm train` and `bilm doctor`."""

import argparse
from dataclasses import asdict

import bilm_jax
from bilm_jax.cli import arguments as shared
from bilm_jax.errors import Exit

EXIT_CODES = {
    "finished": Exit.DONE,
    "diverged": Exit.DIVERGED,
    "preempted": Exit.PREEMPTED,
    "interrupted": Exit.INTERRUPTED,
}


def add_commands(commands: "shared.Commands") -> None:
    add_train_arguments(shared.add_command(commands, "train", _train, "train a biLM, or resume"))
    parser = shared.add_command(commands, "doctor", _doctor, "check that a cluster can hold a run")
    add_train_arguments(parser)
    shared.add_json(parser)


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser)
    parser.add_argument("--data", required=True, metavar="CORPUS", help="made by `bilm prepare`")
    parser.add_argument("--out", required=True, metavar="RUN", help="a folder, local or on gs://")
    parser.add_argument("--init-from", metavar="MODEL", help="start from this model's weights")


def _train(arguments: argparse.Namespace) -> int:
    result = bilm_jax.train(
        arguments.config,
        arguments.data,
        arguments.out,
        overrides=arguments.set,
        init_from=arguments.init_from,
        take_over_process=True,
    )
    return EXIT_CODES[result.state]


def _doctor(arguments: argparse.Namespace) -> None:
    from bilm_jax.training.train import doctor

    found = doctor(
        arguments.config, arguments.data, arguments.out, arguments.set, arguments.init_from
    )
    from bilm_jax.runtime.processes import is_leader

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
    ]
    if is_leader():
        shared.show(arguments, asdict(found), "\n".join(lines))
