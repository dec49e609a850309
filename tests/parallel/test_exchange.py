import jax
import numpy as np
import pytest

from bilm_jax.parallel.exchange import Exchange
from bilm_jax.parallel.mesh import SHARDED, make_mesh
from bilm_jax.parallel.table import TableLayout
from bilm_jax.runs.checksums import checksums

WORDS = 103
TABLE = np.random.default_rng(0).normal(size=(WORDS, 6)).astype(np.float32)


@pytest.mark.parametrize("devices", [1, 2, 3, 4])
def test_the_stored_table_is_the_same_on_any_mesh(devices):
    layout = TableLayout(make_mesh(jax.devices()[:devices]), WORDS)
    placed = layout.place(TABLE)
    last = np.asarray(placed.addressable_shards[-1].data)
    np.testing.assert_array_equal(last[:5], TABLE[devices - 1 :: devices][:5])
    stored = layout.to_stored(layout.from_stored(layout.to_stored(placed)))
    np.testing.assert_array_equal(stored, TABLE)
    assert checksums({"table": stored}) == checksums({"table": TABLE})


def test_ids_that_crowd_one_device_take_more_rounds_and_none_is_lost():
    layout = TableLayout(make_mesh(jax.devices()), WORDS)
    ids = np.random.default_rng(1).integers(0, WORDS, (4, 30))
    ids[2] = np.arange(30) % 25 * 4 + 1  # all on device 1

    def on_device(share, ids):
        exchange, places = Exchange.plan(layout, ids, capacity=4)
        fetched, served = exchange.fetch(share)
        returned = exchange.send_back(jax.numpy.zeros_like(fetched).at[places].add(1), served)
        uses = jax.numpy.zeros_like(share).at[served].add(returned, mode="drop")
        return fetched[places], uses, exchange.rounds[None]

    run = jax.shard_map(
        on_device, mesh=layout.mesh, in_specs=SHARDED, out_specs=SHARDED, check_vma=False
    )
    rows, uses, rounds = jax.jit(run)(layout.place(TABLE), ids.ravel())
    assert list(rounds) == [7] * 4
    np.testing.assert_array_equal(rows, TABLE[ids.ravel()])
    np.testing.assert_array_equal(
        layout.to_stored(uses)[:, 0], np.bincount(ids.ravel(), minlength=WORDS)
    )
