"""The model in one of a run's checkpoints."""

from collections.abc import Mapping

import jax

from bilm_jax.storage.checkpoints import Checkpoints
from bilm_jax.storage.run import Run, perplexities
from bilm_jax.storage.stored_model import Arrays, Shape, StoredModel, dense_shapes, softmax_shapes
from bilm_jax.text.vocabulary import Vocabulary


def read_run(run: Run, wanted: int | str | None) -> StoredModel:
    record, step, checkpoints = run.read(), run.choose_step(wanted), Checkpoints(run)
    config, facts = record.config.model, checkpoints.facts(step)
    table = softmax_shapes(config, record.corpus["report"]["vocabulary"])

    def read(kind: str, shapes: Mapping[str, Shape]) -> Arrays:
        wanted = {f"{kind}.{n}": jax.ShapeDtypeStruct(s, "float32") for n, s in shapes.items()}
        arrays = checkpoints.read(step, wanted)
        checkpoints.verify(step, arrays, facts)
        return {name.removeprefix(f"{kind}."): x for name, x in arrays.items()}

    def accumulators() -> Arrays:
        return read("accumulators", dense_shapes(config) | table)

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
        read_accumulators=accumulators if record.config.optimizer.name == "adagrad" else None,
    )
