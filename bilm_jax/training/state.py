"""Everything that a step changes: making it, sharding it, and naming it for storage."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import optax
from jax.sharding import NamedSharding

from bilm_jax.cluster.mesh import COPIED, DIVIDED, STATE
from bilm_jax.cluster.table import TableLayout
from bilm_jax.config.schema import Config, OptimizerConfig
from bilm_jax.model.bilm import BiLM, zero_state
from bilm_jax.model.cell import LSTMState
from bilm_jax.model.softmax import Softmax
from bilm_jax.model.weights import fresh, named_arrays, stored


class TrainState(NamedTuple):
    model: Any
    model_optimizer: Any
    softmax: Any
    softmax_optimizer: Any
    lstm: Any

    def named(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        for module, optimizer in (self[0:2], self[2:4]):
            parts = {"weights": module, "accumulators": optimizer[0].sum_of_squares}
            for kind, part in parts.items():
                arrays |= {f"{kind}.{name}": x for name, x in named_arrays(part).items()}
        for i, layer in enumerate(self.lstm):
            arrays |= {f"state.lstm{i}.cell": layer.cell, f"state.lstm{i}.hidden": layer.hidden}
        return arrays


SPECS = TrainState(COPIED, COPIED, DIVIDED, DIVIDED, STATE)


def make_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    return optax.adagrad(config.learning_rate, config.initial_accumulator, eps=0.0)


def run_key(seed: int, purpose: str) -> jax.Array:
    # Naming the generator keeps a run the same whatever JAX's default is set to.
    key = jax.random.key(seed, impl="threefry2x32")
    return jax.random.fold_in(key, ("model", "softmax", "dropout", "resets").index(purpose))


@dataclass(frozen=True)
class StateLayout:
    config: Config
    table: TableLayout

    def fresh(self) -> TrainState:
        return self._initializer()

    @cached_property
    def abstract(self) -> TrainState:
        """Shapes and shardings, with nothing allocated."""

        def shard(spec: Any, part: Any) -> Any:
            sharding = NamedSharding(self.table.mesh, spec)
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), part
            )

        return TrainState(*map(shard, SPECS, jax.eval_shape(self._initializer)))

    def stored_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = self.abstract.named()
        for name in filter(_is_table, shapes):
            shape = (self.table.words, *shapes[name].shape[1:])
            sharding = self.table.stored_sharding(shape)
            shapes[name] = jax.ShapeDtypeStruct(shape, "float32", sharding=sharding)
        return shapes

    def to_stored(self, state: TrainState) -> dict[str, jax.Array]:
        return {n: self.table.to_stored(x) if _is_table(n) else x for n, x in state.named().items()}

    def from_stored(self, arrays: Mapping[str, jax.Array]) -> TrainState:
        placed = {n: self.table.from_stored(x) if _is_table(n) else x for n, x in arrays.items()}
        return self.from_named(placed)

    def from_named(self, arrays: Mapping[str, jax.Array]) -> TrainState:
        config, template = self.config.model, self.abstract

        def modules(kind: str) -> tuple[BiLM, Softmax]:
            source = stored({name.removeprefix(f"{kind}."): x for name, x in arrays.items()})
            return BiLM(source, config), Softmax(source, self.table.words, config.lstm.dim)

        (model, softmax), accumulators = modules("weights"), modules("accumulators")
        return TrainState(
            model,
            optax.tree.set(template.model_optimizer, sum_of_squares=accumulators[0]),
            softmax,
            optax.tree.set(template.softmax_optimizer, sum_of_squares=accumulators[1]),
            tuple(
                LSTMState(arrays[f"state.lstm{i}.cell"], arrays[f"state.lstm{i}.hidden"])
                for i in range(config.lstm.layers)
            ),
        )

    @cached_property
    def _initializer(self) -> Any:
        config, table = self.config, self.table

        @jax.jit
        @partial(jax.shard_map, mesh=table.mesh, in_specs=(), out_specs=SPECS, check_vma=False)
        def initialize() -> TrainState:
            model = BiLM(fresh(run_key(config.seed, "model")), config.model)
            key, dim = run_key(config.seed, "softmax"), config.model.lstm.dim
            softmax = Softmax.fresh_rows(key, table.own_ids(), dim)
            optimizer = make_optimizer(config.optimizer)
            lstm = zero_state(config.model.lstm, config.train.global_batch // table.devices)
            return TrainState(model, optimizer.init(model), softmax, optimizer.init(softmax), lstm)

        return initialize


def _is_table(name: str) -> bool:
    return ".softmax." in name
