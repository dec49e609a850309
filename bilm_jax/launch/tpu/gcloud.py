"""Calls to gcloud. The TPU launcher uses it for the bucket too, so that one login is enough."""

import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from bilm_jax.errors import UnavailableError


class Answer(NamedTuple):
    ok: bool
    output: str
    error: str


def gcloud(command: Sequence[str], content: bytes = b"", timeout_s: float = 300) -> Answer:
    try:
        # In a session of its own, gcloud is not cut off halfway by the terminal's Ctrl-C.
        result = subprocess.run(
            command, input=content, capture_output=True, start_new_session=True, timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        return Answer(False, "", f"gcloud did not answer in {timeout_s:.0f} s")
    output, error = (text.decode(errors="replace") for text in (result.stdout, result.stderr))
    return Answer(result.returncode == 0, output, error.strip())


def upload(url: str, content: bytes) -> None:
    if not (answer := gcloud(upload_command(url), content)).ok:
        raise UnavailableError(f"gcloud could not write {url}: {answer.error}")


def download(url: str) -> str:
    """The text of all the objects that `url` matches, which may be none."""
    answer = gcloud(download_command(url))
    if not answer.ok and "matched no objects" not in answer.error:
        raise UnavailableError(f"gcloud could not read {url}: {answer.error}")
    return answer.output


def upload_command(url: str) -> list[str]:
    return ["gcloud", "storage", "cp", "-", url]


def download_command(url: str) -> list[str]:
    return ["gcloud", "storage", "cat", url]
