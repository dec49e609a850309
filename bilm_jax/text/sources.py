"""What a TEXT argument names: a file, a folder, a glob, standard input or a dataset."""

import glob
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike, is_remote, locate
from bilm_jax.text import benchmark
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.records import read_records

Texts = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class Source:
    name: str
    read: Callable[[], Iterator[list[str]]]
    """Yields blocks of records. A record is a line, or a dataset's text, which may have several."""
    repeatable: bool = True


class Named(Protocol):
    @property
    def name(self) -> str: ...


def as_list(texts: Texts) -> list[str]:
    return [os.fspath(x) for x in ([texts] if isinstance(texts, str | os.PathLike) else texts)]


def find_sources(
    texts: Texts, options: ReadOptions, benchmark_part: str = "heldout"
) -> list[Source]:
    """Checks that everything named exists before anything is read. A file counts once."""
    sources: dict[str, Source] = {}
    for text in as_list(texts):
        if text == "-":
            read = partial(read_records, sys.stdin.buffer, "standard input", options)
            sources[text] = Source("standard input", read, repeatable=False)
        elif text.startswith("tfds:"):
            from bilm_jax.text.tfds import Dataset

            sources[text] = Source(text, Dataset(text, options).read)
        else:
            named = text.startswith(benchmark.PREFIX)
            for file in (
                benchmark.open_benchmark(text).shards(benchmark_part) if named else _files(text)
            ):
                sources.setdefault(os.path.abspath(file), file_source(file, options))
    return list(sources.values())


def file_source(path: PathLike, options: ReadOptions) -> Source:
    def read() -> Iterator[list[str]]:
        with locate(path).open("rb") as file:
            yield from read_records(file, str(path), options)

    return Source(str(path), read, repeatable=is_remote(path) or os.path.isfile(path))


def read_all(sources: Iterable[Source]) -> Iterator[list[str]]:
    for source in sources:
        yield from source.read()


def repeatable(sources: Sequence[Source], scratch: Path) -> list[Source]:
    """The same sources, with any that can be read only once, such as a pipe, kept in `scratch`."""

    def spooled(source: Source, path: Path) -> Source:
        blocks = 0
        with path.open("wb") as file:
            for block in source.read():
                pickle.dump(block, file)  # JSON would turn `Tokens` into plain strings
                blocks += 1

        def read() -> Iterator[list[str]]:
            with path.open("rb") as file:
                yield from (pickle.load(file) for _ in range(blocks))

        return Source(source.name, read)

    return [s if s.repeatable else spooled(s, scratch / str(i)) for i, s in enumerate(sources)]


def names(sources: Sequence[Named]) -> str:
    more = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
    return sources[0].name + more


def _files(text: str) -> list[str]:
    path = locate(text)
    if is_remote(path):
        if not path.exists() or path.is_dir():
            raise BilmError(f"{text}: no such file. On gs://, name each file.")
        return [text]
    if path.is_dir():
        files = _files_under(Path(text).expanduser())
        if not files:
            raise BilmError(f"{text} is a folder with no files in it.")
        return files
    if path.exists():
        return [os.path.expanduser(text)]
    if not glob.has_magic(text):
        raise BilmError(f"{text}: no such file or folder.")
    matches = [Path(match) for match in sorted(glob.glob(os.path.expanduser(text), recursive=True))]
    files = [
        f for match in matches for f in (_files_under(match) if match.is_dir() else [str(match)])
    ]
    if not files:
        raise BilmError(f"{text}: no file has this name or matches it as a pattern.")
    return files


def _files_under(folder: Path) -> list[str]:
    """In name order, leaving out hidden files and those that file managers add."""
    files: list[str] = []
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and path.name not in ("Thumbs.db", "desktop.ini"):
            files += _files_under(path) if path.is_dir() else [str(path)]
    return files
