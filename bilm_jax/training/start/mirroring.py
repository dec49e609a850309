"""Which mirror a command means, and so where its run stands before the job restores it."""

import contextlib
from collections.abc import Iterator

from bilm_jax.config.keys import override
from bilm_jax.config.loading import load_config, parse_overrides
from bilm_jax.config.schema import Config
from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike, is_on_s3, is_remote, locate
from bilm_jax.training.start.arguments import TrainArguments

_KEY = "checkpoint.mirror"


def named_mirror(arguments: TrainArguments) -> str | None:
    """The mirror that the command itself names, which is all that a bare machine has to go by."""
    given = parse_overrides(arguments.overrides)
    if _KEY in given:
        return override(Config(), {_KEY: given[_KEY]}, "--set").checkpoint.mirror
    if arguments.config is None or arguments.branch_from:
        return None
    return load_config(arguments.config).checkpoint.mirror


def check_places(out: PathLike, mirror: str | None) -> None:
    if is_on_s3(out):
        raise BilmError(
            f"Orbax cannot save to s3://. Give --out a local folder, and add --set {_KEY}={out}"
        )
    if mirror is None:
        return
    locate(mirror)
    if is_remote(out):
        raise BilmError(f"--out {out} already outlives its machine, so it takes no {_KEY}.")


@contextlib.contextmanager
def blaming_mirror(out: PathLike, standing: PathLike) -> Iterator[None]:
    """Adds the remedy to a refusal that speaks of the mirror as if it were `out`."""
    try:
        yield
    except BilmError as error:
        if standing == out:
            raise
        raise BilmError(
            f"{error} {standing} is this command's {_KEY}. Another run needs another mirror."
        ) from None
