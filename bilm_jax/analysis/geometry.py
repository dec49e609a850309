"""Ethayarajh's (2019) measures of a set of vectors. Leading axes, such as layers, are kept."""

import numpy as np
from jaxtyping import Float

Vectors = Float[np.ndarray, "*layers uses dim"]
PerLayer = Float[np.ndarray, "*layers"]


def unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def self_similarity(vectors: Vectors) -> PerLayer:
    """The mean cosine over distinct pairs."""
    units, count = unit(vectors), vectors.shape[-2]
    all_pairs, own = (units.sum(axis=-2) ** 2).sum(axis=-1), (units**2).sum(axis=(-2, -1))
    return (all_pairs - own) / (count * (count - 1))


def intra_sentence_similarity(vectors: Vectors) -> PerLayer:
    """The mean cosine between a sentence's words and their mean."""
    return (unit(vectors) * unit(vectors.mean(axis=-2, keepdims=True))).sum(axis=-1).mean(axis=-1)


def explainable_variance(vectors: Vectors) -> PerLayer:
    """Returns the fraction of the squared singular values that the first one has. The vectors are
    not centred, so this is how well one fixed direction could stand in for them all."""
    squares = np.linalg.svd(vectors.astype(np.float64), compute_uv=False) ** 2
    return squares[..., 0] / np.maximum(squares.sum(axis=-1), 1e-30)


def principal_plane(vectors: Float[np.ndarray, "uses dim"]) -> Float[np.ndarray, "uses 2"]:
    """Directions on their two main axes, within -1 to 1. Differences of rounding come out as 0."""
    centred = (units := unit(vectors)) - units.mean(axis=0)
    points = centred @ np.linalg.svd(centred, full_matrices=False).Vh[:2].T
    points = np.pad(points, ((0, 0), (0, 2 - points.shape[1])))
    return points / reach if (reach := np.abs(points).max()) > 1e-4 else np.zeros_like(points)
