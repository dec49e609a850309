"""Joining the other processes of a job, agreeing with them, and leaving them.

A process joins others only when a launcher's environment variables ask it to. Otherwise nothing
here opens a socket or looks for a cluster.
"""

import ipaddress
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from bilm_jax.errors import BilmError

T = TypeVar("T")

_JOIN_SECONDS = 900
_LEAVE_SECONDS = 5


def join(timeout_s: float) -> None:
    environment = os.environ
    if environment.get("BILM_COORDINATOR") is None or jax.distributed.is_initialized():
        return
    # JAX's own handler would take SIGTERM, which the training loop answers with a save.
    jax.config.update("jax_enable_preemption_service", False)
    initialize = partial(
        jax.distributed.initialize,
        initialization_timeout=_JOIN_SECONDS,
        heartbeat_timeout_seconds=max(4, int(timeout_s * 0.75)),
    )
    if (coordinator := environment["BILM_COORDINATOR"]) == "auto":
        initialize()
        return
    try:
        count, index = int(environment["BILM_PROCESSES"]), int(environment["BILM_PROCESS"])
        devices = [int(i) for i in environment.get("BILM_LOCAL_DEVICES", "").split(",") if i]
    except (KeyError, ValueError) as error:
        raise BilmError(
            f"BILM_COORDINATOR is set, so BILM_PROCESSES and BILM_PROCESS must be numbers: {error}"
        ) from None
    loopback = _is_loopback(coordinator.rpartition(":")[0])
    if loopback:
        _keep_gloo_on_loopback()
    initialize(
        coordinator,
        count,
        index,
        local_device_ids=devices or None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if loopback else None,
    )


def leave(code: int) -> None:
    """Ends a joined process. JAX's own shutdown waits for every peer, even one that is stuck."""
    if jax.distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        threading.Timer(_LEAVE_SECONDS, os._exit, [code]).start()
        try:
            jax.distributed.shutdown()
        finally:
            os._exit(code)


def is_leader() -> bool:
    """On TPUs the leader need not be the coordinator's host, nor the same host after a restart."""
    return jax.process_index() == 0


def gather(value: T) -> list[T]:
    """Returns every process's value, sent as JSON. All processes must call this together."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    padded = data.ljust(max(1024, 1 << longest.bit_length()))  # few sizes, few compilations
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def together(action: Callable[[], T], kind: type[BilmError] = BilmError) -> T:
    """Runs `action` everywhere. If it raises `kind` on any process, it raises on all."""
    try:
        result = action()
    except kind as error:
        gather(f"Process {jax.process_index()}, on {socket.gethostname()}: {error}")
        raise
    for problem in gather(None):
        if problem is not None:
            raise kind(problem)
    return result


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _keep_gloo_on_loopback() -> None:
    """CPU collectives listen on the hostname's address, and no public option changes that."""
    from jax._src.lib import _jax

    make = _jax.make_gloo_tcp_collectives
    setattr(_jax, "make_gloo_tcp_collectives", partial(make, hostname="127.0.0.1"))  # noqa: B010
