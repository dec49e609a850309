"""Everything that a step changes: making it, sharding it, and naming it for storage."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from bilm_jax.cluster.mesh import COPIED, DIVIDED, STATE
from bilm_jax.cluster.table import TableLayout
from bilm_jax.config.schema import Config
from bilm_jax.model.bilm import BiLM, zero_state
from bilm_jax.model.cell import LSTMState
from bilm_jax.model.softmax import Softmax
from bilm_jax.model.weights import WeightSource, fresh, named_arrays, stored
from bilm_jax.training.optimizers import dense_slots, table_slots


class TrainState(NamedTuple):
    model: Any
    model_optimizer: Any
    softmax: Any
    softmax_optimizer: Any
    lstm: Any

    def named(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        for module, slots in (self[0:2], self[2:4]):
            for kind, part in {"weights": module, **slots}.items():
                arrays |= {f"{kind}.{name}": x for name, x in named_arrays(part).items()}
        for i, layer in enumerate(self.lstm):
            arrays |= {f"state.lstm{i}.cell": layer.cell, f"state.lstm{i}.hidden": layer.hidden}
        return arrays


SPECS = TrainState(COPIED, COPIED, DIVIDED, DIVIDED, STATE)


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

        def source(kind: str) -> WeightSource:
            return stored({name.removeprefix(f"{kind}."): x for name, x in arrays.items()})

        def softmax(kind: str) -> Softmax:
            return Softmax(source(kind), self.table.words, config.lstm.dim)

        return TrainState(
            BiLM(source("weights"), config),
            {kind: BiLM(source(kind), config) for kind in template.model_optimizer},
            softmax("weights"),
            {kind: softmax(kind) for kind in template.softmax_optimizer},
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
            dense, rows = (
                dense_slots(config.optimizer, model),
                table_slots(config.optimizer, softmax),
            )
            lstm = zero_state(config.model.lstm, config.train.global_batch // table.devices)
            return TrainState(model, dense, softmax, rows, lstm)

        return initialize


def _is_table(name: str) -> bool:
    return ".softmax." in name
