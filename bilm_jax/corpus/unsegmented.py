"""Noticing a text that was split on spaces, but has none between its words."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Scripts that are written without spaces, and a mean length of token that their words do not reach.
_LONGEST_MEAN = {
    r"[\p{Han}\p{Hiragana}\p{Katakana}]": 4,
    r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]": 12,
}
_LEAST_FRACTION = 0.1  # of the text's characters, for a script to count
_FEWEST_WORDS_IN_A_LINE, _LONGEST_MEAN_WORD = 1.5, 20

log = logging.getLogger(__name__)


def warn_if_unsegmented(types: pa.Array, counts: np.ndarray, sentences: int) -> None:
    characters = counts * pc.utf8_length(types).to_numpy()
    for script, longest in _LONGEST_MEAN.items():
        own = pc.match_substring_regex(types, script).to_numpy(zero_copy_only=False)
        in_script = characters[own].sum()
        if in_script > max(_LEAST_FRACTION * characters.sum(), longest * counts[own].sum()):
            example = types[int(np.argmax(characters * own))].as_py()
            log.warning(
                f"The text seems to have no spaces between its words: {example[:40]!r} is one "
                "token. Prepare it with --tokenizer words, or with --tokenizer sentencepiece."
            )
            return
    words = counts.sum()
    if (
        words < _FEWEST_WORDS_IN_A_LINE * sentences
        and characters.sum() > _LONGEST_MEAN_WORD * words
    ):
        log.warning(
            "Most lines are one long token, so a model would learn nothing of context. Prepare the "
            "text with --tokenizer words or --tokenizer sentencepiece, or give sequences as FASTA."
        )
