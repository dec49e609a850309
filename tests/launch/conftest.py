import os

import pytest

from tests.launch.commands import DATA


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Makes a bash script, which is on PATH unless `name` has a folder."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def make(name, script):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
        return str(tmp_path / name)

    return make


@pytest.fixture
def corpus_in_bucket(bucket, corpus):
    bucket.upload(corpus, DATA.removeprefix("gs://bucket/"))
