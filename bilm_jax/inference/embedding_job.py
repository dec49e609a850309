"""Embedding a text of any size into one HDF5 file, in a job that can be interrupted."""

import hashlib
import itertools
import json
import logging
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tqdm import tqdm

from bilm_jax.errors import BilmError
from bilm_jax.formats.vector_file import Contents, Line, VectorFile
from bilm_jax.inference.lines import tokenized_lines
from bilm_jax.inference.model import TOKEN_BUDGET, Layers, Model, Pool, Start, check_length
from bilm_jax.io.paths import PathLike, is_remote, locate
from bilm_jax.text.sources import Source, names, read_all, repeatable
from bilm_jax.text.tokenizers import Tokens

_HDF5_BYTES_PER_LINE = 500

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EmbedOptions:
    state: Start = "warm"
    layers: Layers = None
    dtype: str = "float32"
    pool: Pool | None = None


def embed_to_file(
    model: Model, sources: Sequence[Source], out: PathLike, options: EmbedOptions
) -> int:
    """Returns the number of lines. The same call after an interruption goes on from there."""
    path = Path(locate(out))
    if is_remote(out) or path.suffix.lower() not in (".hdf5", ".h5"):
        raise BilmError(f"--out {out}: name a local file that ends in .hdf5.")
    if path.exists():
        raise BilmError(f"{out} already exists. Choose another --out, or remove it first.")
    (sample,) = model.iter_embed([["a"]], **asdict(options))
    pooled = options.pool in ("mean", "max")

    with tempfile.TemporaryDirectory() as scratch:
        sources = repeatable(sources, Path(scratch))
        # This first pass also finds a bad line before any time is spent on the others.
        digest, lines, tokens = hashlib.sha256(json.dumps(asdict(options)).encode()), 0, 0
        size = 0
        for sentence in tokenized_lines(model, sources):
            digest.update(spelled := " ".join([*sentence, "\n"]).encode())
            size += 2 * len(spelled)  # the file keeps the tokens, in JSON
            lines, tokens = lines + 1, tokens + len(sentence)
            check_length(len(sentence), f"{names(sources)}: line {lines}")
        for _, array in sorted((model.stored.weights | model.stored.start).items()):
            digest.update(zlib.crc32(array.data).to_bytes(4))
        settings = asdict(options) | {"tokenizer": model.stored.tokenizer.kind}
        if model.precision != "float32":  # so that a job never resumes in another precision
            digest.update(model.precision.encode())
            settings["precision"] = model.precision
        size += lines * sample.nbytes if pooled else tokens * sample.nbytes
        size += 0 if pooled else lines * _HDF5_BYTES_PER_LINE
        log.info(f"{lines:,} lines, {tokens:,} tokens: about {_readable(size)} of vectors")

        about = {"model": model.stored.name} | {k: x for k, x in settings.items() if x is not None}
        contents = Contents(
            sample, lines if pooled else None, about, _lines(model, sources, options)
        )
        with VectorFile(path, digest.hexdigest(), contents) as file:
            _check_disk(path, 2 * size - file.bytes_written)
            sentences = tokenized_lines(model, sources)
            done = sum(map(len, itertools.islice(sentences, file.lines)))
            if file.lines:
                log.info(f"Resuming at line {file.lines + 1:,}")
            to_embed, to_count = itertools.tee(sentences)
            results = zip(model.iter_embed(to_embed, **asdict(options)), to_count, strict=True)
            began, first, estimated = time.monotonic(), done, False
            with tqdm(total=tokens, initial=done, unit=" tokens", disable=None) as bar:
                for vectors, sentence in results:
                    file.append(vectors)
                    done += len(sentence)
                    bar.update(len(sentence))
                    if not estimated and done - first >= 0.9 * TOKEN_BUDGET:
                        left = (tokens - done) * (time.monotonic() - began) / (done - first)
                        log.info(f"Estimated time left: {tqdm.format_interval(left)}")
                        estimated = True
    return lines


def _lines(model: Model, sources: Sequence[Source], options: EmbedOptions) -> Iterator[Line]:
    by_word = options.pool == "words" and model.stored.tokenizer.kind == "sentencepiece"
    for text in itertools.chain.from_iterable(read_all(sources)):
        tokens = text.split() if by_word else model.tokenize(text)
        yield Line(tokens, text.id if isinstance(text, Tokens) else None)


def _check_disk(path: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(path.parent).free):
        raise BilmError(
            f"{path} needs about {_readable(needed)}, for the file and the parts that it is joined "
            f"from, but its disk has {_readable(free)} free. "
            "Choose another disk, or write less with --dtype float16, --layers or --pool mean."
        )


def _readable(size: int) -> str:
    return tqdm.format_sizeof(size, "B")
