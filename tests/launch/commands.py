"""A `train` command whose every character must reach the job as it was typed."""

import contextlib
import threading

from bilm_jax.cli.main import make_parser
from bilm_jax.config.loading import load_config
from bilm_jax.runs.lease import Lease
from bilm_jax.runs.run import Run
from tests import tiny

NASTY = """a b 'c' "d" $HOME $(id) `id` \\ ; é"""
DATA, RUN = f"gs://bucket/{NASTY}", "gs://bucket/it's $a run"
SETTINGS = "seed=7", "train.global_batch=32"
TRAIN = ["--", *tiny.train_arguments(DATA, RUN, *SETTINGS)]
TPU = ["launch", "tpu", "--name", "slice", "--zone", "z", "--accelerator", "v5litepod-16"]
PODS = ["launch", "kubernetes", "--name", "elmo", "--image", "i"]


def assert_arrived(arguments):
    parsed = make_parser().parse_args(arguments)
    assert (parsed.data, parsed.out) == (DATA, RUN)
    assert load_config(parsed.config, parsed.set) == load_config(str(tiny.CONFIG), SETTINGS)


@contextlib.contextmanager
def obedient_job(run):
    """Holds a run as a job would, until it is asked to stop. It must have been, by the end."""
    lease = Lease(Run(run), lease_s=5)

    def obey():
        tiny.wait_until(lambda: lease.stop_requested)
        lease.update(state="stopped")
        lease.release()

    thread = threading.Thread(target=obey, daemon=True)
    thread.start()
    yield
    assert lease.stop_requested
    thread.join()
