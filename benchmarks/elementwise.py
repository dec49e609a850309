"""The bytes that a GPU step moves outside its matmuls: python -m benchmarks.elementwise --help

They are counted in the program that XLA compiles for one H100, which needs the `plan-gpu` extra
but no GPU. Loops are left out, since the step's normally run zero times.
"""

import argparse
import os
import re
from collections import Counter
from functools import cache

os.environ["JAX_PLATFORMS"] = "cpu"  # before JAX is imported: the GPU's plugin is only a compiler

from benchmarks.material import Material
from benchmarks.results import add_material_arguments
from bilm_jax.config.loading import load_config
from bilm_jax.corpus.rows import RowReader
from bilm_jax.corpus.store import open_corpus
from bilm_jax.ops.compute import compute_for
from bilm_jax.planning.compiled import compile_step
from bilm_jax.planning.hlo import Computation, Instruction, Program
from bilm_jax.planning.plan import BENCHMARK_WORDS
from bilm_jax.planning.targets import find_target
from bilm_jax.runtime.devices import xla_flags
from bilm_jax.training.step.shape import BatchShape

_READS_A_PART = ("slice", "dynamic-slice", "gather")
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}


def size(instruction: Instruction) -> int:
    return sum(array.bytes for array in instruction.results)


def fusion_bytes(body: Computation) -> int:
    """A slice reads only its part of a parameter, and an update in place writes only its part."""

    @cache
    def needed(name: str) -> float:
        """The fraction of an instruction's result that the kernel uses."""
        users = {key: user for key, user in body.items() if name in user.operands}
        whole, parts = float(not users), 0.0
        for key, user in users.items():
            if user.opcode in _READS_A_PART and user.operands[0] == name:
                parts += needed(key) * size(user) / size(body[name])
            elif user.opcode not in _UPDATE_OPERAND or user.operands[0] != name:
                whole = max(whole, needed(key))
        return min(1.0, whole + parts)

    def written(instruction: Instruction) -> int:
        if instruction.opcode in ("tuple", "bitcast"):
            return sum(written(body[name]) for name in instruction.operands)
        if instruction.opcode in _UPDATE_OPERAND:
            return size(body[instruction.operands[_UPDATE_OPERAND[instruction.opcode]]])
        return size(instruction)

    parameters = [name for name, x in body.items() if x.opcode == "parameter"]
    return round(sum(needed(x) * size(body[x]) for x in parameters)) + written(
        list(body.values())[-1]
    )


def moved(program: Program) -> Counter[str]:
    """Bytes by kind of kernel and shape of its largest result."""
    totals = Counter[str]()
    for name, instruction in program.computations[program.entry].items():
        if instruction.opcode == "fusion":
            body = re.findall(r"calls=(%[\w.-]+)", instruction.attributes)[0]
            shape = max(instruction.results, key=lambda array: array.bytes).shape
            totals[f"{name[1:].partition('.')[0]} {shape}"] += fusion_bytes(
                program.computations[body]
            )
        elif instruction.opcode == "copy":
            totals[f"copy {instruction.results[0].shape}"] += 2 * size(instruction)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.elementwise", description=__doc__)
    add_material_arguments(parser)
    arguments = parser.parse_args()
    material = Material(arguments.work, arguments.train, arguments.heldout)
    corpus, config = open_corpus(material.corpus(BENCHMARK_WORDS)), load_config("elmo")
    words, sample = corpus.train.spellings, RowReader(corpus.train, config.train, 0).sample
    with xla_flags("bfloat16"):
        if not (devices := find_target("h100:1").devices):
            parser.error("install the plan-gpu extra")
        shape = BatchShape.fitting(sample, words, config, BENCHMARK_WORDS, 1)
        compiled = compile_step(shape, words, devices, compute_for(devices[0], "bfloat16"))
    totals = moved(Program(compiled.as_text() or ""))
    print(f"{totals.total() / 1e9:.1f} GB in all")
    for kind, count in totals.most_common(20):
        print(f"{count / 1e6:8,.0f} MB  {kind}")


if __name__ == "__main__":
    main()
