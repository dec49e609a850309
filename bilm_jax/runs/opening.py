"""Opening whatever a MODEL argument names. Only a run needs JAX."""

from bilm_jax.errors import BilmError
from bilm_jax.formats.opening import is_url, open_export
from bilm_jax.formats.stored_model import StoredModel
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.runs.run import Run


def open_model(
    model: PathLike, step: int | str | None = None, options: PathLike | None = None
) -> StoredModel:
    if not is_url(model):
        path = locate(model)
        if path.parent.name == "checkpoints" and step is None and Run(path.parent.parent).exists():
            path, step = path.parent.parent, path.name
        if options is None and Run(path).exists():
            from bilm_jax.runs.run_model import read_run

            return read_run(Run(path), step)
    if step is not None:
        raise BilmError(f"{model} is not a run, so it has no steps to choose from.")
    return open_export(model, options)
