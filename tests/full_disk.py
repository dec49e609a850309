"""A limit on the size of files, at which the kernel fails a write as it does on a full disk."""

import resource
import sys
from contextlib import contextmanager
from unittest import mock


@contextmanager
def files_limited_to(size):
    """Python's bytecode and JAX's compiled programs are not cached meanwhile. They would be cut
    short, and later tests would read them."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        mock.patch.object(sys, "dont_write_bytecode", True),
        mock.patch("jax._src.compilation_cache.put_executable_and_time"),
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
