"""`bilm node`, whose parts only `launch/node.sh` calls."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from bilm_jax.cli import arguments as shared


def add_commands(commands: "shared.Commands") -> None:
    node = commands.add_parser("node", description="The parts of launch/node.sh.")
    parts = node.add_subparsers(required=True, dest="part")

    parser = shared.add_command(parts, "check", _check, "check the storage and the GPUs")
    parser.add_argument("out")
    shared.add_config(parser)
    parser.add_argument("--run", required=True, dest="folder")
    parser.add_argument("--gpus", type=shared.natural, required=True)
    parser.add_argument("--install-seconds", type=shared.natural, required=True)

    parser = shared.add_command(parts, "stage", _stage, "run a command, and note its minutes")
    parser.add_argument("--out", required=True)
    parser.add_argument("--unless", metavar="PATH", help="do nothing if this exists")
    parser.add_argument("name")
    parser.add_argument("command", nargs=argparse.REMAINDER)

    parser = shared.add_command(parts, "field", _field, "print a value of a JSON object")
    parser.add_argument("file")
    parser.add_argument("key")

    parser = shared.add_command(parts, "report", _report, "write the page of results")
    parser.add_argument("out")
    parser.add_argument("--run", required=True, dest="folder")
    parser.add_argument("--reach", required=True, metavar="FILE")
    parser.add_argument("--evaluation", required=True, metavar="FILE")


def _check(arguments: argparse.Namespace) -> None:
    began = time.monotonic()
    from bilm_jax.config.loading import load_config
    from bilm_jax.launch.node import add_seconds, check_node

    config = load_config(arguments.config, arguments.set)
    check_node(arguments.out, arguments.folder, config, arguments.gpus)
    add_seconds(arguments.out, "install", arguments.install_seconds)
    add_seconds(arguments.out, "check", time.monotonic() - began)


def _stage(arguments: argparse.Namespace) -> int:
    from bilm_jax.cli.main import main
    from bilm_jax.io.paths import exists, locate
    from bilm_jax.launch.local import stop_with_parent
    from bilm_jax.launch.node import timed

    if arguments.unless and exists(locate(arguments.unless)):
        return 0
    stop_with_parent()  # a shell passes no SIGTERM on
    with timed(arguments.out, arguments.name):
        return main(arguments.command)


def _field(arguments: argparse.Namespace) -> None:
    value = _read(arguments.file)[arguments.key]
    for item in value if isinstance(value, list) else [value]:
        print(item)


def _report(arguments: argparse.Namespace) -> None:
    from bilm_jax.analysis.benchmark_page import write_benchmark_page
    from bilm_jax.launch.node import stage_seconds

    message = _read(arguments.reach)["message"]
    evaluation = _read(arguments.evaluation)
    seconds = stage_seconds(arguments.out)
    print(write_benchmark_page(arguments.out, arguments.folder, message, evaluation, seconds))


def _read(file: str) -> dict[str, Any]:
    """The file is a job's standard output, in which NCCL and a job that was restarted print too."""
    lines = Path(file).read_text(errors="replace").splitlines()
    return dict(json.loads([line for line in lines if line.startswith("{")][-1]))
