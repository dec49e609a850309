"""Joining a job and leaving it, on clusters that are not as tidy as loopback."""

import signal

import jax
import pytest
from jax._src import compilation_cache

from bilm_jax.launch.local import free_port
from bilm_jax.runtime import devices, processes
from tests import jobs, tiny

# `bilm train`, with a job that only joins. Its leader then takes a while to close.
ONLY_JOIN = """
import os, sys, time
import bilm_jax
from types import SimpleNamespace
from bilm_jax.runtime import processes

def train(**arguments):
    processes.join(timeout_s=5)
    print("joined", processes.gather(1), os.environ.get("http_proxy"), flush=True)
    if processes.is_leader():
        time.sleep(float(os.environ.get("CLOSING_SECONDS", 0)))
    return SimpleNamespace(state="finished")

bilm_jax.train = train
"""


def start_two(folder):
    """The leader is not the coordinator's process, as may be so on a TPU slice."""
    prefixes = {i: ("-c", ONLY_JOIN + jobs.renumbered(1 - i)[1]) for i in (0, 1)}
    return jobs.start_by_hand([tiny.train_arguments("corpus", "run")] * 2, folder, prefixes)


@pytest.mark.slow
def test_the_coordinator_waits_for_a_leader_that_is_slow_to_close(tmp_path, monkeypatch):
    monkeypatch.setenv("CLOSING_SECONDS", "9")
    codes = [process.wait(120) for process in start_two(tmp_path)]
    assert codes == [0, 0], (tmp_path / "1.log").read_text()


@pytest.mark.slow
def test_a_proxy_gets_none_of_the_jobs_traffic_and_still_serves_the_rest(tmp_path, monkeypatch):
    proxy = f"http://127.0.0.1:{free_port()}"
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, proxy)
    monkeypatch.delenv("no_proxy", raising=False)
    assert [process.wait(90) for process in start_two(tmp_path)] == [0, 0]
    assert f"joined [1, 1] {proxy}" in (tmp_path / "0.log").read_text()


def start_alone(index, command, log, **options):
    environment = {
        "BILM_COORDINATOR": f"127.0.0.1:{free_port()}",
        "BILM_PROCESSES": "2",
        "BILM_PROCESS": str(index),
    }
    return tiny.spawn(command, log, environment=environment, **options)


@pytest.mark.slow
def test_a_process_that_waits_for_peers_says_so_and_can_be_stopped(corpus, tmp_path):
    _, *arguments = tiny.train_arguments(corpus, tmp_path / "run")
    cases = [
        ("train", 0, signal.SIGTERM, 75),
        ("train", 1, signal.SIGINT, 130),
        ("doctor", 1, signal.SIGTERM, 75),
    ]
    waiting = [
        start_alone(index, [command, *arguments], tmp_path / f"{i}.log")
        for i, (command, index, _, _) in enumerate(cases)
    ]
    for i, (_, _, number, _) in enumerate(cases):
        log = tmp_path / f"{i}.log"
        tiny.wait_until(lambda log=log: "Waiting for the other processes" in log.read_text(), 90)
        waiting[i].send_signal(number)
    assert [process.wait(60) for process in waiting] == [code for *_, code in cases]


@pytest.mark.slow
def test_a_peer_that_never_comes_is_named_and_allows_a_restart(tmp_path):
    script = f"{ONLY_JOIN}processes._PEERS_SECONDS = 3\n{jobs.renumbered(1)[1]}"
    command = tiny.train_arguments("corpus", "run")
    assert start_alone(1, command, tmp_path / "log", prefix=("-c", script)).wait(90) == 1
    log = (tmp_path / "log").read_text()
    assert "did not all join" in log and "Traceback" not in log


@pytest.mark.parametrize(
    "platform, count, version, cached",
    [
        ("gpu", 2, (0, 10, 2), False),
        ("gpu", 1, (0, 12, 1), True),
        ("tpu", 2, (0, 12, 1), True),
        ("cpu", 2, (0, 10, 2), True),
        ("cpu", 2, (0, 12, 1), False),
    ],
)
def test_a_job_that_the_compilation_cache_could_hang_does_without_it(
    monkeypatch, platform, count, version, cached
):
    monkeypatch.setattr(jax, "__version_info__", version)
    backend = jax.devices()[0].client
    assert compilation_cache.is_cache_used(backend)
    monkeypatch.setenv("BILM_COORDINATOR", "auto")
    monkeypatch.setattr(jax.distributed, "initialize", lambda **arguments: None)
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax, "process_count", lambda: count)
    try:
        processes.join(timeout_s=5)
        devices.use_compilation_cache()
        assert compilation_cache.is_cache_used(backend) == cached
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.reset_cache()
