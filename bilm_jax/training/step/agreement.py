"""Whether two forms of the train step do the same thing to the same state and batch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from bilm_jax.config.keys import override
from bilm_jax.config.schema import Config
from bilm_jax.parallel.dense import layer_of
from bilm_jax.training.step.state import StateLayout, TrainState, is_table
from bilm_jax.training.step.step import StepResult
from bilm_jax.training.step.update import Hyperparameters

Quantities = dict[str, list[Array]]
"""What a step gave, by kind and place, such as `update of lstm0`."""

# The relative error that each kind may have. Adam and Muon scale the smallest parts of a gradient
# up, and their rounding with them. An accelerator runs Muon in bfloat16 at either precision.
_LIMITS = {
    "float8": {
        "loss": 0.01,
        "gradient norm": 0.1,
        "state": 0.15,
        "gradient": 0.5,
        "update": 0.9,
    },
    "bfloat16": {
        "loss": 0.002,
        "gradient norm": 0.03,
        "state": 0.03,
        "gradient": 0.2,
        "update": 0.6,
    },
    "float32": {
        "loss": 1e-4,
        "gradient norm": 3e-3,
        "state": 1e-3,
        "gradient": 0.02,
        "update": 0.6,
    },
}

# The stored names of an optimiser's state that, after one step, is a multiple of the gradient.
_GRADIENTS = ("momenta", "means")
_SPREADS = {"bias": 0.2, "cell": 3.0, "hidden": 1.0}


class Difference(NamedTuple):
    quantity: str
    error: float
    limit: float

    @property
    def is_small(self) -> bool:
        return self.error <= self.limit  # false for NaN


def probing_hyperparameters(config: Config) -> Hyperparameters:
    """With these every weight learns at once, and by so much that float32 holds its change."""
    settings = {
        "optimizer.learning_rate": 100.0,
        "optimizer.table_learning_rate": 100.0,
        "optimizer.warmup_steps": 0,
        "optimizer.weight_decay": 0.0,
        "optimizer.clip_norm": None,
        "train.softmax_only_steps": 0,
    }
    return Hyperparameters.of(override(config, settings, "the check of the step"))


def probe(
    layout: StateLayout, step: Callable[[TrainState], tuple[TrainState, StepResult]]
) -> Quantities:
    """Takes one step from a fixed state. All processes call this together."""
    after, result = step(_probing_state(layout))
    return _quantities(_probing_state(layout), after, result)


def differences(ours: Quantities, plain: Quantities, precision: str) -> list[Difference]:
    """The one that is worst for its limit comes first."""
    found = [
        Difference(name, float(error), _LIMITS[precision][name.partition(" of ")[0]])
        for name, error in jax.device_get(_relative_errors(ours, plain)).items()
    ]
    return sorted(found, key=lambda x: -np.nan_to_num(x.error / x.limit, nan=np.inf))


def _probing_state(layout: StateLayout) -> TrainState:
    return jax.jit(_spread, donate_argnums=0, out_shardings=layout.shardings)(layout.fresh(0))


def _spread(state: TrainState) -> TrainState:
    """A fresh state's biases and cells are zero, so it would not show a kernel that drops them, or
    one that forgets to clip."""

    def spread(name: str, x: Array) -> Array:
        size = _SPREADS.get(name.rpartition(".")[2])
        if size is None or not name.startswith(("weights.", "state.")):
            return x
        return x + size * jnp.sin(jnp.arange(x.size).reshape(x.shape))

    leaves = [spread(name, x) for name, x in state.named().items()]
    return jax.tree.unflatten(jax.tree.structure(state), leaves)


@partial(jax.jit, donate_argnames="after")
def _quantities(before: TrainState, after: TrainState, result: StepResult) -> Quantities:
    found: Quantities = {"loss": [result.losses], "gradient norm": [result.grad_norm]}
    earlier = before.named()
    for name, x in after.named().items():
        part, _, weight = name.partition(".")
        if part == "weights" and f"accumulators.{weight}" in earlier and not is_table(name):
            # Adagrad's first update is nearly a multiple of the gradient.
            found[f"gradient of {weight}"] = [x - earlier[name]]
        elif part == "weights":
            found.setdefault(f"update of {layer_of(weight)}", []).append(x - earlier[name])
        elif part == "state":
            found[f"state of {weight}"] = [x]
        elif part in _GRADIENTS:
            found[f"gradient of {weight}"] = [x]
    return found


@jax.jit
def _relative_errors(ours: Quantities, plain: Quantities) -> dict[str, Array]:
    def error(name: str) -> Array:
        distance = optax.tree.norm(optax.tree.sub(ours[name], plain[name]))
        return jnp.where(distance == 0, 0, distance / optax.tree.norm(plain[name]))

    return {name: error(name) for name in plain}
