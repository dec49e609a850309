"""What the text of a compiled program shows: its collectives, and the work around them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bilm_jax.ops.lstm.cell import TIME_LOOP

_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) \(.*\{$", re.MULTILINE)
_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", re.MULTILINE
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%[\w.-]+")
_CONTRACTED_AXES = re.compile(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d",]*)')
_KINDS = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")


class Array(NamedTuple):
    shape: tuple[int, ...]
    bytes: int


class Instruction(NamedTuple):
    results: list[Array]
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    def called(self, attribute: str) -> str:
        """Returns the name of the computation that this attribute gives, such as a loop's body."""
        return re.findall(rf"{attribute}=({_NAME.pattern})", self.attributes)[0]


Computation = dict[str, Instruction]


@dataclass(frozen=True)
class Collective:
    kind: str
    largest_array: int
    """In elements."""
    in_time_loop: bool
    in_every_step: bool
    """False inside a loop, such as that of the exchange's further rounds."""
    bytes_sent: int
    """By each chip."""
    starts_at: float = 0.0
    ends_at: float = 0.0
    """The matmul FLOPs that are scheduled before its start, and before the wait for its end."""


def bytes_sent(kind: str, operand_bytes: int, chips: int) -> int:
    """What each chip sends, if a collective goes round a ring."""
    others = chips - 1
    factors = {"all-gather": others, "all-reduce": 2 * others / chips, "collective-permute": 1}
    return round(operand_bytes * factors.get(kind, others / chips))


class Program:
    """An optimised program. Its instructions stand in the order in which they are scheduled."""

    def __init__(self, hlo: str) -> None:
        parts = _COMPUTATION.split(hlo)
        self.computations = dict(zip(parts[2::3], map(_parse, parts[3::3]), strict=True))
        self.entry = parts[2::3][parts[1::3].index("ENTRY ")]

    def time_loops(self) -> list[str]:
        """The bodies of the loops that the model names as its loops over time."""
        return self._loops(TIME_LOOP)

    def collectives(self, chips: int) -> list[Collective]:
        in_time, in_any = (self._reachable(self._loops(name)) for name in (TIME_LOOP, ""))
        found = []
        for name in sorted(self._reachable([self.entry]) - self._asynchronous()):
            body = self.computations[name]
            for key, kind, starts_at, ends_at in self._scheduled_collectives(body):
                operands = [x for operand in body[key].operands for x in body[operand].results]
                largest = max(math.prod(x.shape) for x in body[key].results)
                sent = bytes_sent(kind, sum(x.bytes for x in operands), chips)
                place = name in in_time, name not in in_any
                found.append(Collective(kind, largest, *place, sent, starts_at, ends_at))
        return found

    def matmul_flops(self) -> float:
        """Those of cuBLAS's calls outside loops."""
        entry = self.computations[self.entry]
        return sum(matmul_flops(entry, instruction) for instruction in entry.values())

    def _scheduled_collectives(self, body: Computation) -> Iterator[tuple[str, str, float, float]]:
        flops, before = 0.0, {}
        for key, instruction in body.items():
            before[key], flops = flops, flops + matmul_flops(body, instruction)
        waits = {x.operands[0]: key for key, x in body.items() if x.opcode.endswith("-done")}
        for key, instruction in body.items():
            opcodes = [instruction.opcode.removesuffix("-start")]
            if instruction.opcode == "async-start":
                inner = self.computations[_NAME.findall(instruction.attributes)[0]]
                opcodes = [x.opcode for x in inner.values()]
            for kind in set(opcodes) & set(_KINDS):
                yield key, kind, before[key], before[waits.get(key, key)]

    def _instructions(self) -> Iterator[Instruction]:
        return (x for body in self.computations.values() for x in body.values())

    def _loops(self, named: str) -> list[str]:
        loops = (x for x in self._instructions() if x.opcode == "while" and named in x.attributes)
        return [x.called("body") for x in loops]

    def _asynchronous(self) -> set[str]:
        starts = (x for x in self._instructions() if x.opcode == "async-start")
        return {_NAME.findall(x.attributes)[0] for x in starts}

    def _reachable(self, waiting: list[str]) -> set[str]:
        reached = set()
        while waiting:
            if (name := waiting.pop()) in self.computations and name not in reached:
                reached.add(name)
                for instruction in self.computations[name].values():
                    waiting += _NAME.findall(instruction.attributes)
        return reached


def _parse(text: str) -> Computation:
    def array(bits: str, sizes: str) -> Array:
        shape = tuple(int(size) for size in sizes.split(",") if size)
        return Array(shape, math.prod(shape) * int(bits or 8) // 8)

    return {
        name: Instruction(
            [array(*x) for x in _ARRAY.findall(results)], opcode, _NAME.findall(operands), rest
        )
        for name, results, opcode, operands, rest in _INSTRUCTION.findall(text)
    }


def is_collective(instruction: Instruction) -> bool:
    return instruction.opcode.startswith((*_KINDS, "async-"))


def matmul_flops(body: Computation, instruction: Instruction) -> float:
    """Returns 0 for what is neither a `dot` nor a call of cuBLAS."""
    contracted = _CONTRACTED_AXES.search(instruction.attributes)
    if not contracted:
        return 0.0
    left = body[instruction.operands[0]].results[0]
    depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", contracted[1]))
    return 2.0 * math.prod(instruction.results[0].shape) * depth
