"""Cloud TPU's names for slices, such as `v5litepod-64`, and the chips that they stand for."""

from typing import NamedTuple

from bilm_jax.errors import BilmError


class Generation(NamedTuple):
    chip: str
    """Its name in a target such as `v5e:8x8`."""
    sides: int
    """Those of its torus."""
    cores_per_chip: int
    """A slice's name counts cores, and JAX joins the two of a v4 or v5p chip into one device."""


GENERATIONS = {
    "v4": Generation("v4", 3, 2),
    "v5litepod": Generation("v5e", 2, 1),
    "v5p": Generation("v5p", 3, 2),
    "v6e": Generation("v6e", 2, 1),
}
_CUBE_SIDE = 4  # a three-sided slice of 64 chips or more is made of cubes


def slice_chips(name: str) -> int | None:
    """Returns None for what is not the name of a slice of a known generation."""
    generation, _, cores = name.partition("-")
    if generation not in GENERATIONS or not cores.isdecimal():
        return None
    return max(1, int(cores) // GENERATIONS[generation].cores_per_chip)


def slice_topology(name: str, chips: int) -> str:
    """Returns the slice as a target, such as `v5e:8x8`. It is as near a square or a cube as can
    be, as Cloud TPU's default shapes are."""
    generation = GENERATIONS[name.partition("-")[0]]
    if generation.sides == 3 and chips % _CUBE_SIDE**3 == 0:
        sides = [_CUBE_SIDE * side for side in _even_factors(chips // _CUBE_SIDE**3, 3)]
    elif chips.bit_count() > 1:
        raise BilmError(f"--target {name}: no slice of that generation has {chips} chips.")
    elif (generation.sides, chips) == (3, 4):
        sides = [2, 2, 1]
    else:
        sides = _even_factors(chips, generation.sides)
    return f"{generation.chip}:{'x'.join(map(str, sides))}"


def _even_factors(number: int, count: int) -> list[int]:
    if count == 1:
        return [number]
    first = max(x for x in range(1, number + 1) if number % x == 0 and x**count <= number)
    return sorted([first, *_even_factors(number // first, count - 1)])
