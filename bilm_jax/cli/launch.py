"""`bilm launch`, `attach`, `stop` and `status`."""

import argparse
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from bilm_jax.cli import arguments as shared
from bilm_jax.cli.train import add_train_arguments, train_options
from bilm_jax.errors import BilmError, Exit


def add_commands(commands: "shared.Commands") -> None:
    launch = commands.add_parser("launch", help="run `train` on many processes or hosts")
    places = launch.add_subparsers(required=True, dest="place")

    add = _add_place(places, "local", "processes on this host")
    add("--processes", type=shared.positive, required=True, metavar="N")
    add("--devices-per-process", type=shared.positive, default=1, metavar="N")

    add = _add_place(places, "slurm", "a Slurm job")
    add("--nodes", type=shared.positive, default=1, metavar="N")
    add("--gpus-per-node", type=shared.positive, metavar="N")
    add("--task-per", choices=["node", "gpu"], default="node")
    add("--account")
    add("--partition")
    add("--time", metavar="D-HH:MM:SS")
    add("--signal-seconds", type=shared.positive, default=180, metavar="N", help="to save in")
    add("--setup", action="append", default=[], metavar="LINE", help="a shell line to run first")
    add("--sbatch", action="append", default=[], metavar="NAME=VALUE", help="any sbatch option")
    add("--chain", action="store_true", help="submit a new job, where requeueing is forbidden")

    add = _add_place(places, "tpu", "a Cloud TPU slice, deleted when the run ends")
    add("--name", required=True)
    add("--zone", required=True)
    add("--accelerator", required=True, metavar="TYPE", help="such as v5litepod-64")
    add("--project")
    add("--runtime", metavar="VERSION", help="the TPU software version")
    add("--spot", action="store_true", help="cheaper, and replaced when it is preempted")
    add("--reserved", action="store_true", help="from the project's reservation")
    add("--queued", action="store_true", help="wait for capacity, as a queued resource")
    add("--existing", action="store_true", help="use your own slice, which is never deleted")
    add("--service-account", metavar="EMAIL")
    add("--network")
    add("--subnetwork")
    add("--internal-ips", action="store_true")
    add("--maintenance-notice", action="store_true", help="save before maintenance (gcloud alpha)")
    add("--env", action="append", default=[], metavar="NAME=VALUE")
    add("--detach", action="store_true", help="return once the slice has the job")

    add = _add_place(places, "kubernetes", "a JobSet")
    add("--name", required=True)
    add("--image", required=True, help="built from launch/Dockerfile")
    add("--hosts", type=shared.positive, default=1, metavar="N")
    add("--namespace")
    add("--service-account")
    add("--volume", dest="volumes", action="append", default=[], metavar="CLAIM:PATH")
    add("--queue", help="a Kueue LocalQueue")
    add("--cpu", metavar="CORES", help="requested for each pod")
    add("--memory", metavar="SIZE", help="requested for each pod, such as 200Gi")
    add("--env", action="append", default=[], metavar="NAME=VALUE")
    secret = "a secret's keys as variables, or as files in PATH"
    add("--secret", dest="secrets", action="append", default=[], metavar="NAME[:PATH]", help=secret)
    add = places.choices["kubernetes"].add_mutually_exclusive_group(required=True).add_argument
    add("--gpus-per-host", type=shared.positive, metavar="N")
    add("--tpu", metavar="TYPE:TOPOLOGY", help="such as tpu-v5-lite-podslice:8x8")

    parser = shared.add_command(commands, "attach", _attach, "follow a TPU job from any machine")
    parser.add_argument("folder", metavar="RUN")

    parser = shared.add_command(commands, "stop", _stop, "stop a TPU job, and delete its slice")
    parser.add_argument("folder", metavar="RUN")

    parser = shared.add_command(commands, "status", _status, "show how runs are doing")
    parser.add_argument("folders", nargs="+", metavar="RUN")
    shared.add_json(parser)


def _add_place(places: "shared.Commands", name: str, summary: str) -> Callable[..., object]:
    add = shared.add_command(places, name, _launch, summary).add_argument
    most = 10 if name == "local" else 50  # elsewhere, preemptions and time limits count too
    add("--max-restarts", type=shared.natural, default=most, metavar="N", help=f"default: {most}")
    add("--dry-run", action="store_true", help="print what would be submitted")
    add("--skip-path-checks", action="store_true", help="for paths that only the job will see")
    add("command", nargs="+", metavar="-- train|doctor ...")
    return add


def _launch(arguments: argparse.Namespace) -> int:
    from bilm_jax.launch import kubernetes, local, slurm
    from bilm_jax.launch.command import TrainCommand
    from bilm_jax.launch.tpu import job as tpu
    from bilm_jax.launch.tpu import slices

    verb, *words = arguments.command
    if verb not in ("train", "doctor"):
        raise BilmError("End the line with `-- train CONFIG ...` or `-- doctor CONFIG ...`.")
    parser = argparse.ArgumentParser(prog=f"bilm {verb}", allow_abbrev=False)
    add_train_arguments(parser)
    given = parser.parse_args(words)
    options = vars(arguments) | ({"max_restarts": 0} if verb == "doctor" else {})

    def build(kind: Any) -> Any:
        return kind(**{f.name: options[f.name] for f in fields(kind) if f.name in options})

    wanted = train_options(given)
    wanted |= {"verb": verb, "skip_path_checks": arguments.skip_path_checks}
    options["train"] = TrainCommand(assignments=wanted.pop("overrides"), **wanted)
    if arguments.place == "tpu":
        options["slice"] = build(slices.Slice)
    kinds = {
        "local": local.LocalJob,
        "slurm": slurm.SlurmJob,
        "tpu": tpu.TpuJob,
        "kubernetes": kubernetes.KubernetesJob,
    }
    job = build(kinds[arguments.place])
    job.check()
    if arguments.dry_run:
        print(job.describe())
        return Exit.DONE
    return int(job.launch())


def _attach(arguments: argparse.Namespace) -> int:
    from bilm_jax.launch.tpu.job import attach

    return attach(arguments.folder)


def _stop(arguments: argparse.Namespace) -> int:
    from bilm_jax.launch.tpu.job import stop

    return stop(arguments.folder)


def _status(arguments: argparse.Namespace) -> None:
    from bilm_jax.runs.status import run_status

    statuses = [run_status(folder)._asdict() for folder in arguments.folders]
    if len(statuses) == 1:
        return shared.show(arguments, statuses[0], _describe_status(statuses[0]))
    named = [{"run": name} | x for name, x in zip(arguments.folders, statuses, strict=True)]
    shared.show(arguments, named, "\n\n".join(map(_describe_status, named)))


def _describe_status(status: dict[str, Any]) -> str:
    lines = {
        "run": "Run: {run}",
        "state": "State: {state}",
        "lineage": "It {lineage}",
        "steps": "Step: {step:,} of {steps:,}",
        "tokens_per_s": "Speed: {tokens_per_s:,.0f} tokens/s",
        "loss": "Loss: {loss:.3f}",
        "heldout_perplexity": "Held-out perplexity: {heldout_perplexity:.1f}",
        "last_checkpoint": "Last checkpoint: step {last_checkpoint:,}",
        "host": "Last heartbeat: {seconds_since_sign_of_life:,.0f} s ago, from {host}",
    }
    return "\n".join(x.format(**status) for key, x in lines.items() if status.get(key) is not None)
