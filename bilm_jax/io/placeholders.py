"""Files that only stand in for their content."""

from bilm_jax.errors import DamagedError

HEAD_BYTES = 64


def refuse_placeholder(head: bytes, name: object) -> None:
    """`head` is the start of the file."""
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise DamagedError(
            f"{name} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its "
            "repository, or download the raw file."
        )
