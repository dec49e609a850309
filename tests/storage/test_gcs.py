"""gs://, against an emulator on loopback."""

import json
import socket
from pathlib import Path

import pytest

from bilm_jax.launch.local import free_port
from bilm_jax.locations import cache_folder
from bilm_jax.storage.models import open_model
from tests import reference, tiny

pytestmark = pytest.mark.drill


@pytest.fixture
def on_gcs(tmp_path):
    """Runs the command as a process whose every Google address is on loopback."""
    port = free_port()
    environment = {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{port}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "XLA_FLAGS": "",  # as the run that it is compared with
        "BILM_CACHE": str(tmp_path / "cache"),
        "JAX_COMPILATION_CACHE_DIR": str(cache_folder("compiled")),
        **dict.fromkeys(
            ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), f"127.0.0.1:{port}"
        ),
    }
    start = [
        "start",
        "--host=127.0.0.1",
        f"--port={port}",
        "--in-memory",
        "--default-bucket=bucket",
    ]
    emulator = tiny.spawn(
        start,
        tmp_path / "emulator.log",
        prefix=[Path(__file__).with_name("gcs_emulator.py")],
        cwd=tmp_path,
    )

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def run(*arguments):
        (log := tmp_path / "log").write_text("")
        assert tiny.spawn(arguments, log, 4, environment).wait(240) == 0, log.read_text()
        return log.read_text()

    tiny.wait_until(listening)
    yield run
    emulator.kill()


def test_a_corpus_a_run_and_an_export_on_gcs(on_gcs, trained, bilm, tmp_path):
    corpus, run, export = (f"gs://bucket/{name}" for name in ("corpus", "run", "export"))
    text = reference.FOLDER / "train.txt", "--heldout", reference.HELDOUT, "--max-vocab", 101
    on_gcs("prepare", *text, "--out", corpus)
    assert "Copying gs://" in on_gcs(*tiny.train_arguments(corpus, run, "train.steps=10"))
    log = on_gcs(*tiny.train_arguments(corpus, run, "checkpoint.keep=1"))
    assert "Resuming from step 10" in log and "Copying" not in log
    status = json.loads(on_gcs("status", run, "--json").splitlines()[-1])
    assert (status["state"], status["last_checkpoint"]) == ("finished", 20)
    assert status["loss"] == tiny.metrics(trained)[20]
    on_gcs("export", run, "--out", export)
    on_gcs("export", export, "--out", tmp_path / "local")
    tiny.assert_same_bits(open_model(tmp_path / "local").weights, open_model(trained).weights)
