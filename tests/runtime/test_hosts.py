"""The same run on any number of processes."""

import shutil

import numpy as np
import pytest

from bilm_jax.config.loading import load_config
from bilm_jax.corpus.mixture import Mixture
from bilm_jax.corpus.store import open_corpus
from tests import jobs, reference, tiny


def test_every_mesh_gets_the_same_targets_and_negatives_for_a_row(corpus):
    import jax

    from bilm_jax.parallel.mesh import make_mesh
    from bilm_jax.training.step.batches import Batches

    config, opened, seen = load_config(str(tiny.CONFIG)), open_corpus(corpus), []
    for devices in (1, 2, 4):
        mesh = make_mesh(jax.devices()[:devices])
        batch = Batches(Mixture.of(opened, config), config, mesh).on_host(17)
        # With blocks of 3, each of these meshes has a draw for each row.
        seen.append([np.concatenate(x, 1) for x in (batch.targets, batch.negatives, batch.tries)])
    for other in seen[1:]:
        assert all(map(np.array_equal, seen[0], other))
    assert [len(np.unique(direction, axis=0)) for direction in seen[0][1]] == [3, 3]


def run_until(step, processes, corpus, run):
    command, log = tiny.train_arguments(corpus, run, f"train.steps={step}"), run.parent / "log"
    job = jobs.launch(processes, command, log) if processes > 1 else tiny.spawn(command, log)
    assert job.wait(300) == 0, log.read_text()


@pytest.fixture(scope="module")
def two(corpus, tmp_path_factory):
    run_until(10, 2, corpus, run := tmp_path_factory.mktemp("two") / "run")
    return run


@pytest.mark.slow
def test_two_processes_train_evaluate_and_save_as_one(two, bilm, tmp_path):
    log = (two.parent / "log").read_text()
    assert log.count("Mesh: 2 x cpu in 2 process") == log.count("step 10/10") == 1
    assert bilm("export", two, "--out", tmp_path / "export").code == 0
    measured = bilm("eval", tmp_path / "export", reference.HELDOUT, "--json").json["perplexity"]
    assert measured == pytest.approx(tiny.metrics(two, "heldout_perplexity")[10], rel=1e-5)


@pytest.mark.slow
def test_saved_on_two_processes_and_resumed_on_one_or_four(
    two, trained, corpus, tmp_path, record_property
):
    for processes in (1, 4):
        run = shutil.copytree(two, tmp_path / str(processes))
        run_until(20, processes, corpus, run)
        ours, expected = tiny.metrics(run), tiny.metrics(trained)
        record_property(f"{processes}", max(abs(ours[s] - expected[s]) for s in expected))
        assert ours == pytest.approx(expected, abs=1e-4)
        evaluations = [tiny.metrics(x, "heldout_perplexity") for x in (run, trained)]
        assert evaluations[0] == pytest.approx(evaluations[1], rel=1e-4)


@pytest.mark.slow
def test_hosts_that_jax_and_the_coordinator_number_differently_share_a_bucket(
    trained, corpus, bucket, tmp_path
):
    """One read of the second job fails, which leaves its hosts with unequal counts of reads."""
    refusals, prefixes = iter([403]), {0: jobs.renumbered(1), 1: jobs.renumbered(0)}
    for steps in (10, 20):
        command = tiny.train_arguments(corpus, "gs://bucket/run", f"train.steps={steps}")
        for index, process in enumerate(jobs.start_by_hand([command] * 2, tmp_path, prefixes)):
            assert process.wait(200) == 0, (tmp_path / f"{index}.log").read_text()
        bucket.fault = lambda method, url: "10/arrays/d/" in url and next(refusals, None)
    assert "Resuming from step 10" in (tmp_path / "1.log").read_text() and bucket.failures[403]
    run = bucket.download("run", tmp_path / "run")
    assert tiny.metrics(run) == pytest.approx(tiny.metrics(trained), abs=1e-4)


@pytest.mark.slow
def test_hosts_whose_devices_alternate_along_the_mesh_train_the_same(trained, corpus, tmp_path):
    """On a TPU slice, the mesh follows the links and not the hosts."""
    script = """
import os, sys
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
from jax.experimental import mesh_utils
from bilm_jax.cli.main import main
honest = mesh_utils.create_device_mesh
mesh_utils.create_device_mesh = lambda shape, devices: honest(shape, devices)[[3, 0, 2, 1]]
sys.exit(main())
"""
    run, prefixes = tmp_path / "run", dict.fromkeys((0, 1), ("-c", script))
    for steps in (10, 20):
        command = tiny.train_arguments(corpus, run, f"train.steps={steps}")
        for index, process in enumerate(jobs.start_by_hand([command] * 2, tmp_path, prefixes)):
            assert process.wait(200) == 0, (tmp_path / f"{index}.log").read_text()
    assert tiny.metrics(run) == pytest.approx(tiny.metrics(trained), abs=1e-4)
    evaluations = [tiny.metrics(x, "heldout_perplexity") for x in (run, trained)]
    assert evaluations[0] == pytest.approx(evaluations[1], rel=1e-4)


@pytest.mark.parametrize(
    "differs, message", [("seed", "disagree on the config"), ("out", "share --out")]
)
@pytest.mark.slow
def test_hosts_that_differ_are_all_refused(corpus, tmp_path, differs, message):
    first = tiny.train_arguments(corpus, tmp_path / "run", "cluster.timeout_s=5")
    second = (
        [*first, "--set", "seed=1"] if differs == "seed" else [*first, "--out", tmp_path / "own"]
    )
    for index, process in enumerate(jobs.start_by_hand([first, second], tmp_path)):
        assert process.wait(120) == 2
        assert message in (tmp_path / f"{index}.log").read_text()
