"""The full softmax over a sharded table."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from bilm_jax.model.softmax import Softmax
from bilm_jax.ops.compute import Compute
from bilm_jax.parallel.mesh import AXIS, SHARDED, from_local, to_local
from bilm_jax.parallel.table import TableLayout

_CHUNK_TARGETS = {False: 1024, True: 8192}


class FullSoftmax:
    def __init__(self, softmax: Softmax, table: TableLayout, compute: Compute) -> None:
        self._softmax, self._table, self._compute = softmax, table, compute
        each = -(-_CHUNK_TARGETS[compute.accelerator] // table.devices)
        self.chunk = each * len(table.mesh.local_devices)
        """How many targets this process may bring to one call."""

    def losses(
        self, hidden: Float[np.ndarray, "words dim"], targets: Int[np.ndarray, " words"]
    ) -> Float[np.ndarray, " words"]:
        """Negative log-probabilities. All processes call this together, each with its own words."""
        spare = self.chunk - len(targets)
        padded = np.pad(hidden, ((0, spare), (0, 0))), np.pad(targets.astype(np.int32), (0, spare))
        inputs = from_local(self._table.mesh, padded)
        return to_local(_losses(self._table, self._compute, self._softmax, *inputs))[: len(targets)]


@partial(jax.jit, static_argnums=(0, 1))
def _losses(
    table: TableLayout, compute: Compute, softmax: Softmax, hidden: Array, targets: Array
) -> Array:
    def on_device(shard: Softmax, hidden: Array, targets: Array) -> Array:
        hidden, targets = lax.all_gather((hidden, targets), AXIS, tiled=True)
        own = shard.log_normaliser(hidden, (table.own_ids() < table.words).sum(), compute)
        shift = lax.pmax(own, AXIS)
        normaliser = shift + jnp.log(lax.psum(jnp.exp(own - shift), AXIS))
        owned = targets % table.devices == lax.axis_index(AXIS)
        losses = jnp.where(owned, normaliser - shard.logits(hidden, targets // table.devices), 0)
        return lax.psum_scatter(losses, AXIS, tiled=True)

    return jax.shard_map(
        on_device, mesh=table.mesh, in_specs=SHARDED, out_specs=SHARDED, check_vma=False
    )(softmax, hidden, targets)
