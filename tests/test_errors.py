import errno
import importlib
import logging
import re

import jax.numpy as jnp
import pytest
from jax.errors import JaxRuntimeError

import bilm_jax
from bilm_jax.errors import BilmError, explain
from bilm_jax.launch.local import free_port
from bilm_jax.runtime.installation import explain_failed_import
from tests import tiny


@pytest.mark.parametrize(
    "error, code, phrases",
    [
        (JaxRuntimeError("INTERNAL: NCCL operation failed: invalid usage"), 1, ["Traceback"]),
        (ValueError("RESOURCE_EXHAUSTED: a bucket's rate limit"), 1, ["Traceback"]),
        (FileNotFoundError(errno.ENOENT, "No such file", "a.txt"), 2, ["a.txt", "Check the path"]),
        (FileNotFoundError(errno.ENOENT, "No usable temporary directory"), 1, ["Traceback"]),
    ],
)
def test_only_a_known_mistake_forbids_a_restart_or_loses_its_traceback(error, code, phrases):
    with pytest.raises(type(error)) as raised:
        raise error
    message, exit_code = explain(raised.value)
    assert exit_code == code and all(phrase in message for phrase in phrases)


def test_running_out_of_device_memory_is_explained():
    with pytest.raises(JaxRuntimeError) as raised:
        jnp.ones((2**30, 2**20)).block_until_ready()
    message, exit_code = explain(raised.value)
    assert exit_code == 2 and "bilm plan" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    "package, source, command",
    [
        ("flax", "raise AttributeError('jax has no such name')", "train"),
        ("flax", "import a_package_that_is_missing", "doctor"),
        ("jax", "raise RuntimeError('jaxlib is too new')", "train"),
        ("pydantic", "raise ImportError('an undefined symbol')", "train"),
    ],
)
def test_a_dependency_that_cannot_be_imported_forbids_a_restart(
    corpus, tmp_path, package, source, command
):
    (tmp_path / f"{package}.py").write_text(source)
    _, *arguments = tiny.train_arguments(corpus, tmp_path / "run")
    broken = {"PYTHONPATH": str(tmp_path), "BILM_COORDINATOR": f"127.0.0.1:{free_port()}"}
    alone = {"BILM_PROCESSES": "1", "BILM_PROCESS": "0"}
    process = tiny.spawn([command, *arguments], tmp_path / "log", environment=broken | alone)
    code = process.wait(120)
    log = (tmp_path / "log").read_text()
    assert code == 2 and f"{package} cannot be imported" in log and "Traceback" not in log
    remedy = log.splitlines()[-1]
    assert " -m pip install " in remedy
    assert re.search(r"'jax(<=[\d.]+,)?>=", remedy)  # pip may list the two bounds in either order


def test_a_name_that_our_module_misses_in_a_dependency_is_blamed_on_the_installation():
    with pytest.raises(AttributeError) as raised:
        exec("import jax; jax.a_later_name", {"__name__": "bilm_jax.ops.compute"})
    assert "bilm_jax.ops.compute cannot be imported" in explain_failed_import(raised.value)


@pytest.mark.parametrize("fault", ["OSError(116, 'Stale file handle')", "MemoryError()"])
def test_a_failure_of_the_machine_during_an_import_is_not_blamed_on_the_installation(
    tmp_path, monkeypatch, fault
):
    (tmp_path / "sound.py").write_text(f"raise {fault}")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises((OSError, MemoryError)) as raised:
        importlib.import_module("sound")
    assert explain_failed_import(raised.value) is None


def test_a_training_log_has_times_and_its_commands_can_be_copied(bilm, monkeypatch):
    def train(**arguments):
        log = logging.getLogger("bilm_jax.training")
        log.info("bilm status run")
        raise BilmError("Run this:\nbilm train --data corpus --out run")

    monkeypatch.setitem(vars(bilm_jax), "train", train)
    lines = bilm("train", "mini", "--data", "corpus", "--out", "run").err.splitlines()
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d error: Run this:", lines[1])
    assert [lines[0], lines[2]] == ["bilm status run", "bilm train --data corpus --out run"]
    assert bilm("status", "absent").err.startswith("error: ")
