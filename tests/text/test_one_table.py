"""One table, written in every format and dialect, gives every command the same records."""

import csv
import gzip
import io
import json
import random

import pyarrow as pa
import pytest
from pyarrow import parquet

from bilm_jax.tasks.readers.squad import QuestionReader
from bilm_jax.tasks.readers.tables import ClassifyReader, PairReader
from bilm_jax.tasks.readers.tagged import TagReader
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.sources import find_sources, read_all
from bilm_jax.text.vocabulary import read_word_list

WORDS = [*",;|\"'#1好", "the", "3.5", "naïve", "text", "label", *map("w{}".format, range(40))]


def delimited(rng, rows, delimiter):
    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    ending = rng.choice(["\n", "\r\n"])
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending)
    writer.writerows([["My data", ""], ["", ""]] * rng.randrange(2))
    writer.writerow(rng.choice([str, str.upper, str.title])(name) for name in rows[0])
    writer.writerows(row.values() for row in rows)
    return text.getvalue()


def encoded(rng, text):
    content = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    return rng.choice([bytes, gzip.compress])(content)


def columnar(rows, new_writer):
    table = pa.Table.from_pylist(rows)
    file = io.BytesIO()
    with new_writer(file, table.schema) as writer:
        writer.write_table(table, 7)
    return file.getvalue()


def every_form(rng, rows, folder, delimiters="\t,;|"):
    """Yields the rows themselves, and then files of them, with the columns in any order."""
    order = rng.sample(list(rows[0]), len(rows[0]))
    rows = [{name: row[name] for name in order} for row in rows]
    yield rows
    contents = [(".csv", encoded(rng, delimited(rng, rows, x))) for x in delimiters]
    contents += [
        (".jsonl", encoded(rng, "\n".join(map(json.dumps, rows)))),
        (".json", encoded(rng, json.dumps(rows, indent=rng.choice([None, 1])))),
        (".jsonl", encoded(rng, json.dumps(rows, indent=rng.choice([None, 1])))),
        (".parquet", columnar(rows, parquet.ParquetWriter)),
        (".arrow", columnar(rows, pa.ipc.new_file)),
        (".arrow", columnar(rows, pa.ipc.new_stream)),
    ]
    for suffix, content in contents:
        path = folder / f"table{rng.choice([suffix, '.txt'])}"
        path.write_bytes(content)
        yield path


def sentence(rng):
    words = [rng.choice(WORDS) + rng.choice("      \n\t") for _ in range(rng.randint(1, 8))]
    return "".join(words).strip()


def trained(reader, data):
    return reader.read_training(find_sources(data, ReadOptions()))


@pytest.mark.parametrize("seed", range(12))
def test_texts_and_labels(seed, tmp_path):
    rng = random.Random(seed)
    rows = [
        {"id": i, "question": sentence(rng), "passage": sentence(rng), "label": i % 3}
        for i in range(20)
    ]
    pairs = [(row["question"], row["passage"]) for row in rows]
    passages = [row["passage"] for row in rows]
    expected = [(x["question"].split(), x["passage"].split(), [str(x["label"])]) for x in rows]
    for data in every_form(rng, rows, tmp_path):
        sources = find_sources(data, ReadOptions(text_field="passage"))
        assert [text for block in read_all(sources) for text in block] == passages
        examples, reader = trained(ClassifyReader(text_column="passage"), data)
        assert examples == reader.read(data) == [example[1:] for example in expected]
        stored = ClassifyReader(known_labels=reader.known_labels, trained=reader.trained)
        assert stored.read(data) == examples and list(stored.read_inputs(data)) == passages
        examples, reader = trained(PairReader(), data)
        assert examples == expected and list(reader.read_inputs(data)) == pairs
        assert list(QuestionReader().read_inputs(data)) == pairs


@pytest.mark.parametrize("seed", range(12))
def test_words_and_tags(seed, tmp_path):
    rng = random.Random(seed)
    sentences = [sentence(rng).split() for _ in range(12)]
    expected = [(words, rng.choices(["O", "B-x", "I-x"], k=len(words))) for words in sentences]
    lists = [{"tokens": words, "ner_tags": tags} for words, tags in expected]
    rows = [
        {"sentence": i, "word": word, "tag": tag}
        for i, example in enumerate(expected)
        for word, tag in zip(*example, strict=True)
    ]

    def conll():
        for line in ("{1} {2}", "{1}\t{2}", "{0}\t{1}\t{2}", "{0}\t{1}\t_\t{2}" + "\t_" * 6):
            blocks = (enumerate(zip(*example, strict=True), 1) for example in expected)
            text = "\n\n".join("\n".join(line.format(i, *x) for i, x in own) for own in blocks)
            (tmp_path / "conll.txt").write_bytes(encoded(rng, text))
            yield tmp_path / "conll.txt"

    for forms in (every_form(rng, rows, tmp_path), every_form(rng, lists, tmp_path, ""), conll()):
        for data in forms:
            examples, reader = trained(TagReader(), data)
            assert [example[:2] for example in examples] == expected
            assert [text.tokens for text in reader.read_inputs(data)] == sentences


@pytest.mark.parametrize("seed", range(6))
def test_words_and_counts(seed, tmp_path):
    rng = random.Random(seed)
    words = rng.sample(WORDS, len(WORDS))
    rows = [{"word": word, "count": 99 - i} for i, word in enumerate(words)]
    for data in every_form(rng, rows, tmp_path):
        if data != rows:
            assert read_word_list(data) == words
