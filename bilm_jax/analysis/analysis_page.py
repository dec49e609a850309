"""The page of `bilm analyze`: each model's measures, and a word's uses in each layer."""

from typing import Any

import numpy as np

from bilm_jax.analysis import geometry, pages
from bilm_jax.analysis.contextuality import Analysis

_NEIGHBOURS, _CONTEXT_TOKENS = 3, 14
_MEASURES = {
    "anisotropy": "Anisotropy",
    "self_similarity_adjusted": "Self-similarity",
    "intra_sentence_similarity_adjusted": "Intra-sentence similarity",
    "explainable_variance_adjusted": "Explainable variance",
}


def analysis_page(analysis: Analysis, model: str, compared: dict[str, Any]) -> bytes:
    """`compared` has the figures of other models, by name."""
    layers = list(map(np.stack, zip(*(use.vectors for use in analysis.uses), strict=True)))
    cosines = [units @ units.T for units in map(geometry.unit, layers)]
    uses = [
        {
            "left": "… " * (start > _CONTEXT_TOKENS) + " ".join(tokens[:start][-_CONTEXT_TOKENS:]),
            "word": " ".join(tokens[start:end]),
            "right": " ".join(tokens[end : end + _CONTEXT_TOKENS])
            + " …" * (len(tokens) - end > _CONTEXT_TOKENS),
            "nearest": [_nearest(layer[i], i) for layer in cosines],
        }
        for i, (tokens, start, end, _) in enumerate(analysis.uses)
    ]
    return pages.render(
        "analysis.html",
        title=f"The layers of {model}" + ", beside other models" * bool(compared),
        models={model: analysis.figures} | compared,
        measures=_MEASURES,
        uses=uses,
        planes=[geometry.principal_plane(layer).tolist() for layer in layers],
    )


def _nearest(cosines: np.ndarray, own: int) -> list[tuple[int, float]]:
    if cosines.min() > 1 - 1e-6:
        return []
    others = [i for i in np.argsort(-cosines, kind="stable").tolist() if i != own]
    return [(i, float(cosines[i])) for i in others[:_NEIGHBOURS]]
