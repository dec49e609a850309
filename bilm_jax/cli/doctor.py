"""`bilm doctor`."""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from bilm_jax.cli import arguments as shared
from bilm_jax.cli.train import add_train_arguments, train_options

if TYPE_CHECKING:
    from bilm_jax.training.doctor import Checkup
    from bilm_jax.training.step_check import TimedStep


def add_commands(commands: "shared.Commands") -> None:
    summary = "check that a cluster can hold a run, and prove and time its step"
    parser = shared.add_command(commands, "doctor", _doctor, summary)
    add_train_arguments(parser)
    shared.add_json(parser)


def _doctor(arguments: argparse.Namespace) -> None:
    from bilm_jax.training.start.arguments import TrainArguments
    from bilm_jax.training.train import doctor

    found = doctor(TrainArguments(**train_options(arguments)))
    from bilm_jax.planning.network_check import assumed_all_reduce_s, network_warnings
    from bilm_jax.runtime.processes import is_leader

    if not is_leader():
        return
    steps = [_step_row(found, form) for form in found.step.forms]
    fastest = found.step.fastest.settings
    warnings = network_warnings(found)
    warnings += [
        f"Do not train with --set {' --set '.join(form.settings)}, which disagrees."
        for form in found.step.forms
        if not form.agrees
    ]
    lines = [
        *_cluster_lines(found, arguments.out),
        "One step in each form, against plain float32, and its time with the real input:",
        *map(_step_line, steps),
        f"Fastest in the run's precision: --set {' --set '.join(fastest)}",
        *(f"Warning: {warning}" for warning in warnings),
    ]
    result = {name: x for name, x in vars(found).items() if name != "step"} | {
        "hosts": [asdict(host) for host in found.hosts],
        "assumed_all_reduce_s": assumed_all_reduce_s(found),
        "steps": steps,
        "fastest": fastest,
        "warnings": warnings,
    }
    shared.show(arguments, result, "\n".join(lines))


def _cluster_lines(found: "Checkup", out: str) -> list[str]:
    return [
        *(
            f"Process {index}, on {host.name}: {host.devices} x {host.device_kind}"
            for index, host in enumerate(found.hosts)
        ),
        f"Every process has written to {out}, and read what the others wrote.",
        f"All-reduce of the dense gradients ({found.all_reduce_bytes / 1e6:,.1f} MB): "
        f"{found.all_reduce_s * 1e3:,.1f} ms",
        f"Save of a checkpoint ({found.checkpoint_bytes / 1e6:,.1f} MB): {found.save_s:,.1f} s, of "
        f"which training waits for {found.save_pause_s:,.1f} s. Restore: {found.restore_s:,.1f} s",
    ]


def _step_row(found: "Checkup", form: "TimedStep") -> dict[str, Any]:
    from bilm_jax.planning.hlo import Program
    from bilm_jax.planning.targets import own_chip
    from bilm_jax.planning.timing import estimate_step

    chips = sum(host.devices for host in found.hosts)
    program = Program(form.compiled.as_text() or "")
    flops = found.step.flops_per_step
    return {
        "form": form.name,
        "settings": form.settings,
        "step_s": form.step_s,
        "tokens_per_s": found.step.tokens_per_step / form.step_s,
        "estimated_step_s": estimate_step(
            own_chip(), chips, form.compute.dtype, flops, program
        ).total_s,
        "agrees": form.agrees,
        "largest_difference": form.difference and form.difference._asdict(),
    }


def _step_line(row: dict[str, Any]) -> str:
    line = (
        f"  {row['form']:<24}{1e3 * row['step_s']:>9,.1f} ms{row['tokens_per_s']:>12,.0f} tokens/s"
        f"  (`plan` estimates {1e3 * row['estimated_step_s']:,.1f} ms)"
    )
    if worst := row["largest_difference"]:
        verdict = "Agrees" if row["agrees"] else "DISAGREES"
        line += (
            f"\n    {verdict}: the {worst['quantity']} differs by {worst['error']:.3%}, "
            f"and may by {worst['limit']:.2%}"
        )
    return line
