"""The lease that stands in for a file lock. Each job is a process, so that it can be killed."""

import json
import signal
import subprocess

import pytest

from bilm_jax.io.paths import replace_file
from bilm_jax.runs.lease import read_status
from bilm_jax.runs.run import Run
from tests import tiny

pytestmark = pytest.mark.slow

JOB_WITHOUT_LOCKS = """
import errno, fcntl, sys
from bilm_jax.runs.lease import Lease
from bilm_jax.runs.run import Run
def unsupported(*arguments):
    raise OSError(errno.ENOSYS, "no locks on this file system")
fcntl.flock = unsupported
owner = Lease(Run(sys.argv[1]), lease_s=6)
print("claimed", flush=True)
sys.stdin.read()
owner.release()
"""


def claim(run, log):
    """A job, once it holds the folder or has given up. It lets go when its input ends."""
    job = tiny.spawn([run.path], log, prefix=("-c", JOB_WITHOUT_LOCKS), stdin=subprocess.PIPE)
    tiny.wait_until(lambda: job.poll() is not None or "claimed" in log.read_text())
    return job


def test_a_second_job_is_kept_out_until_the_first_dies(tmp_path):
    run = Run(tmp_path / "run")
    first, second = claim(run, tmp_path / "first"), claim(run, tmp_path / "second")
    assert first.poll() is None and second.poll() is not None
    assert f"BilmError: Another job is training in {run.path} (process {first.pid} " in (
        (tmp_path / "second").read_text()
    )

    first.kill()
    first.wait()
    third = claim(run, tmp_path / "third")
    assert third.poll() is None, (tmp_path / "third").read_text()
    third.communicate(timeout=60)
    assert third.returncode == 0 and read_status(run)["pid"] == third.pid


def test_a_job_whose_folder_was_taken_over_stops(tmp_path):
    run = Run(tmp_path / "run")
    job = claim(run, tmp_path / "log")
    usurped = json.dumps(read_status(run) | {"job": "another"}).encode()

    def has_stopped():
        replace_file(run.status, usurped)  # each time, since a heartbeat may be on its way
        return job.poll() is not None

    tiny.wait_until(has_stopped, 60)
    assert job.returncode == 2
    assert "Another job has taken over" in (tmp_path / "log").read_text()


def test_a_job_that_lost_its_lease_leaves_the_new_owners_status_alone(tmp_path):
    run = Run(tmp_path / "run")
    job = claim(run, tmp_path / "log")
    job.send_signal(signal.SIGSTOP)
    owner = claim(run, tmp_path / "owner")
    job.stdin.close()
    job.send_signal(signal.SIGCONT)
    job.wait(60)
    beat = read_status(run)
    assert (beat["pid"], beat["state"]) == (owner.pid, "running")
    tiny.wait_until(lambda: read_status(run)["time"] > beat["time"], 60)
    owner.communicate(timeout=60)
    assert owner.returncode == 0
