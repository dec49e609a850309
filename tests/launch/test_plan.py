import json
import subprocess
import sys
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import pytest

from bilm_jax.launch.compiled import collectives
from bilm_jax.ops.lstm.scan import _over_time
from bilm_jax.parallel.mesh import AXIS, SHARDED, make_mesh
from tests import tiny


def test_the_local_plan_compiles_the_step_and_finds_no_collective_in_the_time_loop(bilm):
    plan = bilm("plan", tiny.CONFIG, "--target", "local", "--json").json
    assert (plan["chips"], plan["memory_source"], plan["fits"]) == (4, "compiler", True)
    table_share = 793_471 * 8 // 4
    assert 2 * 4 * table_share < plan["memory_per_chip"] < 4 * 4 * table_share
    assert {"all-reduce", "all-to-all"} == {one["kind"] for one in plan["collectives"]}
    assert plan["time_loops"] == 4  # two layers, each forward and backward
    assert not any(one["in_time_loop"] for one in plan["collectives"])
    assert max(one["largest_array"] for one in plan["collectives"]) < table_share / 100


def test_a_collective_in_a_time_loop_would_be_found():
    def program(x):
        return jax.lax.pmax(_over_time(5, lambda t, x: jax.lax.psum(jnp.sin(x), AXIS), x), AXIS)

    mesh = make_mesh(jax.devices())
    sharded = jax.shard_map(
        program, mesh=mesh, in_specs=SHARDED, out_specs=SHARDED, check_vma=False
    )
    found = collectives(jax.jit(sharded).lower(jnp.ones((8, 3))).compile().as_text())
    assert sorted((one.in_time_loop, one.largest_array) for one in found) == [(False, 6), (True, 6)]


def test_a_gpu_plan_is_labelled_an_estimate_and_says_what_to_change(bilm):
    plan = bilm("plan", "elmo", "--target", "h100:1", "--json").json
    assert plan["flops_per_step"] / 7680 == pytest.approx(590e6, rel=0.05)
    assert plan["fits"] and plan["memory_source"] == "estimate" and plan["bytes_sent_per_chip"] == 0
    text = bilm("plan", "elmo", "--target", "h100:8", "--set", "train.global_batch=131072").out
    assert "does not fit. Raise cluster.microbatches" in text and "not a measurement" in text
    advised = "--set=train.global_batch=131072", "--set=cluster.microbatches=16", "--json"
    assert bilm("plan", "elmo-fast", "--target", "h100:8", *advised).json["fits"]
    bilm("plan", "elmo", "--target", "h100:256").refuses("does not divide", "512")
    bilm("plan", "elmo", "--target", "v5e:64").refuses("v5e:8x8")


@pytest.mark.drill
@pytest.mark.parametrize("target, rows", [("v5e:2x4", 384), ("v5e:8x8", 384), ("v5e:16x16", 8192)])
def test_the_full_step_compiles_for_a_tpu_slice_and_fits(target, rows, record_property):
    if find_spec("libtpu") is None:
        pytest.skip("this needs the tpu extra")
    command = f"-m bilm_jax plan elmo --target {target} --set train.global_batch={rows} --json"
    plan = json.loads(subprocess.check_output([sys.executable, *command.split()]))
    record_property("plan", plan)
    assert plan["fits"] and plan["memory_source"] == "compiler" and plan["collectives"]
    assert plan["time_loops"] == 4  # two layers, each forward and backward
    assert not any(one["in_time_loop"] for one in plan["collectives"])
    assert max(one["largest_array"] for one in plan["collectives"]) < 793_471 * 512 / 10
