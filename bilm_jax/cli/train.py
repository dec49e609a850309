"""`bilm train`."""

import argparse
import logging
from typing import Any

from bilm_jax.cli import arguments as shared
from bilm_jax.errors import Exit

log = logging.getLogger(__name__)


def add_commands(commands: Any) -> None:
    add_train_arguments(shared.add_command(commands, "train", _train, "train a biLM, or resume"))


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser)
    parser.add_argument("--data", required=True, metavar="CORPUS", help="made by `bilm prepare`")
    parser.add_argument("--out", required=True, metavar="RUN", help="a folder, local or on gs://")
    parser.add_argument("--init-from", metavar="MODEL", help="start from this model's weights")


def _train(arguments: argparse.Namespace) -> int:
    from bilm_jax.training.train import train

    outcome = train(
        arguments.config, arguments.data, arguments.out, arguments.set, arguments.init_from
    )
    log.log(logging.ERROR if outcome.exit == Exit.DIVERGED else logging.INFO, outcome.message)
    return outcome.exit
