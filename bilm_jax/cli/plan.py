"""`bilm plan`."""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from bilm_jax.cli import arguments as shared

if TYPE_CHECKING:
    from bilm_jax.planning.plan import Plan


def add_commands(commands: "shared.Commands") -> None:
    parser = shared.add_command(commands, "plan", _plan, "size a run up for some hardware")
    shared.add_config(parser)
    parser.add_argument(
        "--target", required=True, help="such as local, h100:8, v5e:8x8 or v5litepod-64"
    )
    parser.add_argument("--data", metavar="CORPUS", help="default: the benchmark's sizes")
    parser.add_argument(
        "--network-gbits",
        type=shared.positive,
        metavar="N",
        help="the Gbit/s of a GPU node's network; default: a fast card for each GPU",
    )
    parser.add_argument(
        "--kernels", type=shared.positive, default=0, metavar="N", help="list the longest kernels"
    )
    shared.add_json(parser)


def _plan(arguments: argparse.Namespace) -> None:
    from bilm_jax.config.loading import load_config
    from bilm_jax.corpus.store import open_corpus
    from bilm_jax.planning.targets import find_target
    from bilm_jax.runtime.devices import xla_flags

    config = load_config(arguments.config, arguments.set)
    corpus = open_corpus(arguments.data) if arguments.data else None
    with xla_flags(config.train.precision):
        target = find_target(arguments.target, arguments.network_gbits)
        from bilm_jax.planning.plan import plan  # only now, since the target sets up JAX

        result = plan(config, target, corpus)
    kernels = [
        f"{1e3 * kernel.estimated_s:7.2f} ms {kernel.launches:5} x {kernel.name}"
        for kernel in result.kernels[: arguments.kernels]
    ]
    shared.show(arguments, asdict(result), "\n".join([_describe(result), *kernels]))


def _describe(plan: "Plan") -> str:
    source = "from the compiler" if plan.memory_source == "compiler" else "an estimate"
    kernels = "compiled kernels" if plan.kernels_source == "compiler" else "kernels from shapes"
    return (
        f"{plan.target}: {plan.chips} chips, with {plan.rows_per_chip} rows each and "
        f"{plan.vocabulary:,} words among them\n"
        f"Memory per chip: {plan.memory_per_chip / 1e9:.2f} GB of "
        f"{plan.memory_limit / 1e9:.1f} GB ({source}). "
        + ("It fits.\n" if plan.fits else f"It does not fit. {plan.advice}\n")
        + f"Each step: {plan.flops_per_step / 1e9:,.1f} GFLOP in all, and "
        f"{plan.bytes_sent_per_chip / 1e6:,.1f} MB sent by each chip ({source}), "
        f"{plan.overlapped_fraction:.0%} of it beside compute\n"
        f"Estimated step: {1e3 * plan.estimated_compute_s:,.1f} ms of compute ({kernels}) and "
        f"{1e3 * plan.estimated_network_wait_s:,.1f} ms of waiting for the network, while a host "
        f"makes a batch in {1e3 * plan.estimated_input_s:,.1f} ms\n"
        f"Estimate, not a measurement: {plan.estimated_tokens_per_s:,.0f} tokens/s, with each chip "
        f"at {plan.estimated_efficiency:.0%} of the speed of one that trains alone. "
        f"{plan.steps:,} steps would take {plan.estimated_hours:,.2f} hours, start-up included"
        + "".join(f"\nWarning: {warning}" for warning in plan.warnings)
    )
