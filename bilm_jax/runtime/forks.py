"""JAX's threads do not survive a fork, and a child that waits for them hangs."""

import os

from bilm_jax.errors import BilmError

_first_user: list[int] = []


def refuse_forked_process() -> None:
    """Call this before each use of JAX. A child inherits the record of its parent's call."""
    if not _first_user:
        _first_user.append(os.getpid())
    if _first_user[0] != os.getpid():
        raise BilmError(
            "This process was forked after a model was loaded, and JAX would hang in it. Start "
            "workers with multiprocessing.get_context('spawn'), or give a PyTorch DataLoader "
            "multiprocessing_context='spawn'. A model can be passed to such workers."
        )
