"""`launch local`. Its restarts are tested with the failures that cause them, in `tests/runtime`."""

import shlex

import pytest

from tests import jobs, tiny
from tests.launch.commands import TRAIN, assert_arrived


def test_local_dry_run(bilm, corpus_in_bucket):
    lines = bilm("launch", "local", "--processes", 4, "--dry-run", *TRAIN).out.splitlines()
    words = shlex.split(lines[2])
    assert len(lines) == 4 and "BILM_PROCESS=2" in words
    assert_arrived(words[words.index("train") :])


@pytest.mark.processes
def test_the_log_is_shown_and_kept_even_after_the_launcher_is_killed(corpus, tmp_path):
    run = tmp_path / "run"
    shown = tmp_path / "shown"
    command = tiny.train_arguments(corpus, run, *jobs.ENDLESS)
    broken = jobs.launch(1, command, shown, "--max-restarts", 0, environment={"JAX_PLATFORMS": "x"})
    assert broken.wait(180) != 0
    first_launch = shown.read_text()

    launcher = jobs.launch(1, command, shown)
    jobs.wait_for_step(run, 1)
    launcher.kill()
    kept = run / "launch/local.log"
    tiny.wait_until(lambda: " is saved" in kept.read_text())
    tiny.wait_until(lambda: " is saved" in shown.read_text())
    assert "backend 'x'" in first_launch and kept.read_text().startswith(first_launch)
    assert "step 1/" in kept.read_text()
