"""From whatever a MODEL argument names to a `StoredModel`."""

from collections.abc import Mapping
from pathlib import Path

import jax

from bilm_jax.errors import BilmError
from bilm_jax.locations import PathLike, locate
from bilm_jax.model.weights import Shape
from bilm_jax.storage import hdf5, native
from bilm_jax.storage.run import Run, perplexities
from bilm_jax.storage.stored_model import Arrays, StoredModel, dense_shapes, softmax_shapes
from bilm_jax.text.vocabulary import Vocabulary


def open_model(model: PathLike, step: int | str | None = None) -> StoredModel:
    path = locate(model)
    if path.parent.name == "checkpoints" and step is None and Run(path.parent.parent).exists():
        path, step = path.parent.parent, path.name
    if Run(path).exists():
        return _open_run(Run(path), step)
    if step is not None:
        raise BilmError(f"{model} is not a run, so it has no steps to choose from.")
    if not path.exists():
        raise BilmError(f"{model}: no such model.")
    if (path / native.MANIFEST).exists():
        return native.read_native(Path(path))
    return hdf5.read_hdf5(Path(path / hdf5.WEIGHTS_FILE), Path(path / hdf5.OPTIONS_FILE))


def _open_run(run: Run, wanted: int | str | None) -> StoredModel:
    from bilm_jax.storage.checkpoints import Checkpoints  # Orbax takes seconds to import

    record, step, checkpoints = run.read(), run.choose_step(wanted), Checkpoints(run)
    config, facts = record.config.model, checkpoints.facts(step)
    table = softmax_shapes(config, record.corpus["report"]["vocabulary"])

    def read(kind: str, shapes: Mapping[str, Shape]) -> Arrays:
        wanted = {f"{kind}.{n}": jax.ShapeDtypeStruct(s, "float32") for n, s in shapes.items()}
        arrays = checkpoints.read(step, wanted)
        checkpoints.verify(step, arrays, facts)
        return {name.removeprefix(f"{kind}."): x for name, x in arrays.items()}

    history = {
        "config": record.config.model_dump(mode="json"),
        "corpus": record.corpus,
        "step": step,
        "heldout_perplexity": perplexities(run.read_metrics()).get(step),
    }
    return StoredModel(
        name=str(checkpoints.path(step)),
        config=config,
        weights=read("weights", dense_shapes(config)),
        tokenizer=run.tokenizer(),
        history=history,
        read_softmax=lambda: (Vocabulary.load(run.path), read("weights", table)),
        read_accumulators=lambda: read("accumulators", dense_shapes(config) | table),
    )
