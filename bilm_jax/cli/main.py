"""The `bilm` command: parsing, logging, and turning errors into exit codes."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType

from tqdm import tqdm

from bilm_jax.cli import demo, launch, plan, prepare, study, tasks, train, use
from bilm_jax.errors import BilmError, Exit, explain
from bilm_jax.version import __version__

log = logging.getLogger("bilm_jax")


class _Handler(logging.Handler):
    """Writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        tqdm.write(level + record.getMessage(), file=sys.stderr)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bilm", description="Pretrain and use ELMo's bidirectional language model."
    )
    parser.add_argument("--version", action="version", version=f"bilm-jax {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, prepare, train, use, launch, plan, study, tasks):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)
    _quieten_orbax()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, _terminate)
    code = _run(arguments)
    if "BILM_COORDINATOR" in os.environ:
        from bilm_jax.runtime.processes import leave

        leave(code)
    return code


def _run(arguments: argparse.Namespace) -> int:
    try:
        code = arguments.run(arguments) or Exit.DONE
        sys.stdout.flush()
        return int(code)
    except BilmError as error:
        log.error(error)
        return Exit.BAD_INPUT
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        message, code = explain(error)
        log.error(message)
        return code


def _quieten_orbax() -> None:
    """When a checkpoint fails, Orbax adds a traceback for each of its arrays to our one message."""

    def report(problem: "sys.UnraisableHookArgs") -> None:
        if str(problem.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(problem)

    sys.unraisablehook = report
    for library in ("absl", "asyncio"):
        logging.getLogger(library).setLevel(logging.CRITICAL)


def _terminate(number: int, frame: FrameType | None) -> None:
    raise SystemExit(Exit.PREEMPTED)  # unwinds, so that half-written output is removed
