"""An estimate of a step's time, from its arithmetic and its collectives.

The compute time rests on one measurement: `elmo` takes 17.1 ms on one H100. By arithmetic, 3.5 ms
of that go to moving the dense weights through memory, whatever the rows, and the rest to the rows.
"""

import math
from collections.abc import Sequence

from bilm_jax.planning.hlo import Collective
from bilm_jax.planning.targets import Chip, Links

MEASURED_ROWS = 384
START_UP_S = 43 + 25  # measured on an H100's host: compiling, and all else before the first step
HOST_TOKENS_PER_S = 3.5e6  # measured on two cores; more are not counted, since that is unmeasured
_FORWARD_BACKWARD_BYTES, _UPDATE_BYTES = 88, 37  # through memory, for each dense weight


def compute_seconds(chip: Chip, flops: float, weights: int, updated_weights: float) -> float:
    """The time in which one chip would take its part of a step, if it never waited for others."""
    moved = _FORWARD_BACKWARD_BYTES * weights + _UPDATE_BYTES * updated_weights
    return flops / (chip.utilisation * chip.flops_per_s) + moved / chip.memory_bytes_per_s


def collective_seconds(collective: Collective, links: Links, chips: int) -> float:
    if collective.kind == "all-to-all":
        remote = 0.0 if chips <= links.node_chips else (chips - links.node_chips) / (chips - 1)
        inside, between = (1 - remote) / links.inside_node, remote / links.all_to_all_between
        return links.hop_s + collective.bytes_sent * max(inside, between)
    rate = links.inside_node if chips <= links.node_chips else links.ring_between
    hops = chips - 1.0
    if collective.kind == "all-reduce":  # up and down a tree of nodes, not round a ring
        hops = 2 * (min(chips, links.node_chips) - 1 + math.log2(max(1, chips / links.node_chips)))
    return hops * links.hop_s + collective.bytes_sent / rate


def waiting_seconds(
    collectives: Sequence[Collective], links: Links, chips: int, seconds_per_flop: float
) -> float:
    """Plays the schedule through, and returns how long the chip waits for the network.

    Collectives queue for the links in the order in which they start. They are assumed not to slow
    the compute that runs beside them.
    """
    events = sorted(
        (position, is_wait, index)
        for index, collective in enumerate(collectives)
        for is_wait, position in enumerate((collective.starts_at, collective.ends_at))
    )
    waited = links_free_at = 0.0
    finishes: dict[int, float] = {}
    for position, is_wait, index in events:
        now = position * seconds_per_flop + waited
        if is_wait:
            waited += max(0.0, finishes[index] - now)
        else:
            duration = collective_seconds(collectives[index], links, chips)
            finishes[index] = links_free_at = max(links_free_at, now) + duration
    return waited
