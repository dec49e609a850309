import csv
import gzip
import io
import json
import logging
import random
from dataclasses import replace

import pandas as pd
import pytest

from bilm_jax.analysis.senses import SenseReader
from bilm_jax.errors import BilmError
from bilm_jax.tasks.raw_text import MAX_TASK_TOKENS
from bilm_jax.tasks.readers.tables import ClassifyReader
from bilm_jax.tasks.readers.tagged import TagReader
from bilm_jax.tasks.schemes import marks_spans, spans
from bilm_jax.tasks.scorers.counts import total
from bilm_jax.tasks.scorers.labels import count_labels, score_labels
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.sources import find_sources
from tests import tiny

FILES = tiny.FIXTURES / "inputs/labelled"
CLASSIFIED = [(["good", ",", "very", "good"], ["pos"]), (['"', "bad", '"', "film"], ["neg"])]
TAGGED = [(["Café", ",", '"'], ["B-place", "O", "O"]), (["#", "1"], ["O", "O"])]
NAMES = [(["Anna", "sleeps"], ["B-PER", "O"]), (["Bob", "runs"], ["B-PER", "O"])]


def classified(path, text=None, label=None):
    return ClassifyReader(text_column=text, label_column=label).read(path)


def tagged(path, text=None, label=None):
    return [x[:2] for x in TagReader(text_column=text, label_column=label).read(path)]


def read_senses(path):
    return SenseReader().read(path)


@pytest.fixture(params=["plain", "windows", "utf-16", "gzip"])
def saved(request, tmp_path):
    def save(text):
        content = {
            "plain": text.encode(),
            "windows": text.replace("\n", "\r\n").encode("utf-8-sig"),
            "utf-16": text.encode("utf-16"),
            "gzip": gzip.compress(text.encode()),
        }
        (tmp_path / "file").write_bytes(content[request.param])
        return tmp_path / "file"

    return save


def test_classified_sentences_in_every_layout(saved):
    for text in [
        'pos good , very good\nneg " bad " film',
        '# made by hand\npos good , very good\nneg " bad " film',
        'pos\tgood , very good\n\nneg\t" bad " film\t\n',
        'label\ttext\npos\tgood , very good\nneg\t""" bad "" film"\n',
        'label\ttext\npos\t"good\t,\nvery good"\nneg\t""" bad "" film"\n',
        'good , very good\tpos\n" bad " film\tneg\n',
        'pos,"good , very good"\nneg,""" bad "" film"\n,\n',
        'id,Sentence,Label\n1,"good ,\nvery good",pos\n2,""" bad "" film",neg\n',
        'label;text\npos;good , very good\nneg;""" bad "" film"\n',
        'Films, 2024;\n;\nLABEL;TEXT\npos;good , very good\nlabel;text\nneg;""" bad "" film"\n',
    ]:
        assert classified(saved(text)) == CLASSIFIED, text


def test_commas_in_the_sentences_do_not_make_a_csv_file(saved):
    examples = classified(saved("1 well , fine\n0 no, never\n1 costs 1,000\n"))
    assert [example.labels for example in examples] == [["1"], ["0"], ["1"]]


def test_tagged_words_in_every_layout(saved):
    def conllu(number, word, tag):
        return "\t".join([number, word, "_", tag, *"______"]) + "\n"

    for text in [
        'Café\tB-place\n,\tO\n"\tO\n\t\n#\tO\n1\tO\n',
        '-DOCSTART- -X- O\n\nCafé NN B-place\n, , O\n" " O\n\n\n# # O\n1 CD O\n',
        'token,tag\nCafé,B-place\n",",O\n"""",O\n,\n#,O\n1,O',
        'tag\tword\nB-place\tCafé\nO\t,\nO\t""""\n\nO\t#\nO\t1\n',
        'Sentence #,Word,POS,Tag\ns1,Café,N,B-place\n,",",P,O\n,"""",P,O\ns2,#,P,O\n,1,N,O',
        "# text = x\n"
        + conllu("1-2", "Café,", "_")
        + "".join(map(conllu, "123", *TAGGED[0]))
        + conllu("3.1", "gone", "VERB")
        + "\n"
        + "".join(map(conllu, "12", *TAGGED[1])),
    ]:
        assert tagged(saved(text)) == TAGGED, text


@pytest.mark.parametrize("name", ["labels.jsonl", "pipe.txt"])
def test_a_file_that_is_clear_needs_no_flag_and_its_first_example_is_shown(name, caplog):
    logging.getLogger("bilm_jax").propagate = True
    with caplog.at_level(logging.INFO, "bilm_jax"):
        assert [x.labels for x in classified(FILES / name)] == [["pos"], ["neg"]] * 3
    assert "'A fine warm film', labelled 'pos'" in caplog.text


@pytest.mark.parametrize(
    "name, columns",
    [
        ("label-last.txt", (None, "2")),
        ("unknown-header.csv", ("message", "Category")),
        ("two-label-columns.csv", (None, "sentiment")),
        ("two-label-columns.csv", ("1", "2")),
    ],
)
def test_an_unclear_file_is_refused_until_its_columns_are_named(name, columns):
    with pytest.raises(BilmError, match="--label-column"):
        classified(FILES / name)
    assert classified(FILES / name, *columns) == classified(FILES / "labels.jsonl")


def test_long_labels_are_not_taken_for_the_text():
    assert classified(FILES / "swapped.tsv")[:2] == [
        (["很好看"], ["positive"]),
        (["太无聊了"], ["negative"]),
    ]


def test_numbers_and_comments_are_not_taken_for_words():
    assert tagged(FILES / "sentence-word-tag.csv") == NAMES
    assert tagged(FILES / "comments-wide.conll") == NAMES
    assert [words for words, _ in tagged(FILES / "comments.conll")] == [
        ["Stop", "aspirin"],
        ["No", "change"],
    ]
    assert tagged(FILES / "index-word-tag.tsv") == tagged(FILES / "index-word-tag.tsv", 2) == NAMES


def test_a_frames_missing_sentence_numbers_go_on_with_the_sentence():
    rows = [(1, "Anna", "B-PER"), (None, "sleeps", "O"), (2, "Bob", "B-PER"), (None, "runs", "O")]
    assert (
        tagged(pd.DataFrame(rows, columns=["Sentence #", "Word", "Tag"]).to_dict("records"))
        == NAMES
    )


def test_bioes_and_its_kin_are_scored_by_span():
    truth = [tags for _, tags in tagged(FILES / "bioes.conll")]
    assert marks_spans(tag for tags in truth for tag in tags)
    assert list(map(spans, truth)) == [[(1, 3, "DRUG")], [(1, 2, "DRUG")], []]
    cut_short = [["O", "S-DRUG", "O", "O"], *truth[1:]]
    counts = total(count_labels(*pair, "prefix") for pair in zip(truth, cut_short, strict=True))
    assert score_labels(counts, by_span=True).overall["span_f1"] == 0.5
    assert spans(["U-a", "B-a", "L-a", "I-a"]) == [(0, 1, "a"), (1, 3, "a"), (3, 4, "a")]
    assert not marks_spans(["NOUN", "S"]) and not marks_spans(["S", "M", "L"])


def test_the_training_file_settles_the_columns_of_the_others(tmp_path):
    files = {
        "train": "id\tbody\tstars\n1\t很好\tpos\n2\t不好\tneg",
        "named": "Stars,text,body\npos,a,好",
        "unnamed": "1\t好\tpos",
        "other": "body,stars\n好,5",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    first = ClassifyReader(text_column="body", label_column="stars")
    _, reader = first.read_training(find_sources(tmp_path / "train", ReadOptions()))
    reader = replace(reader, text_column=None, label_column=None)
    for name in ("named", "unnamed"):
        assert reader.read(tmp_path / name) == [(["好"], ["pos"])]
        assert list(reader.read_inputs(tmp_path / name)) == ["好"]
    with pytest.raises(BilmError, match="none of the model's labels"):
        reader.read(tmp_path / "other")


def as_table(rng, rows, header):
    """With a random delimiter and, at random, a header in any case, a title and swapped columns."""
    text, delimiter = io.StringIO(), rng.choice("\t,;|")
    writer = csv.writer(text, delimiter=delimiter, lineterminator=rng.choice(["\n", "\r\n"]))
    if has_header := rng.random() < 0.6:
        title = [["My data", ""], ["", ""]] * rng.randrange(2)
        rows = [*title, [rng.choice([str.upper, str.title, str])(x) for x in header], *rows]
    order = rng.choice([1, -1]) if has_header or header[0] == "text" else 1
    writer.writerows(row[::order] for row in rows)
    return text.getvalue()


@pytest.mark.parametrize("seed", range(40))
def test_a_labelled_set_comes_back_from_every_layout(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "file"
    words = [
        *[*",;|\"'#1好", "the", "a", "film", "3.5", "naïve", "text", "label"],
        *map("w{}".format, range(50)),
    ]
    sentences = [rng.choices(words, k=rng.randint(2, 8)) for _ in range(30)]
    names = rng.choice([["0", "1"], ["pos", "neg"], ["a_rather_long_label", "another_long_one"]])
    labels = [(words, [names[i % 2]]) for i, words in enumerate(sentences)]
    rows = [[" ".join(words), label] for words, (label,) in labels]
    for text in [
        as_table(rng, [*rows[:9], ["", ""], *rows[9:]], ["text", "label"]),
        "\n".join(f"{label} {text}" for text, label in rows),
        "\n\n".join(json.dumps({"id": 1, "text": text, "label": label}) for text, label in rows),
    ]:
        path.write_bytes(text.encode())
        assert classified(path) == labels, text

    tags = [(words, rng.choices(["O", "B-x", "I-x"], k=len(words))) for words in sentences]
    rows = [row for pair in tags for row in [*zip(*pair, strict=True), ("", "")]]
    for text in [
        as_table(rng, rows, ["word", "tag"]),
        "\n".join(" _ ".join(row) if any(row) else "\n# a comment" for row in rows),
        "\n".join(json.dumps({"id": 1, "tokens": words, "ner_tags": own}) for words, own in tags),
        "\n".join("\t".join(["1", w, "_", t, *"______"]) if w else "" for w, t in rows),
    ]:
        path.write_bytes(text.encode())
        assert tagged(path) == tags, text


def test_senses_with_or_without_a_header(saved):
    rows = "bank%1:17:01::\t1\tthe bank , wet\nwet%5:00:00::\t3\tthe bank , wet\n"
    for text in (rows, "sense\tindex\tsentence\n" + rows):
        uses = read_senses(saved(text))
        assert [(u.lemma, u.words[u.position]) for u in uses] == [
            ("bank%1", "bank"),
            ("wet%3", "wet"),
        ]


@pytest.mark.parametrize(
    "read, text, message",
    [
        (classified, "a\tone two\na\tthree\nc\n", "line 3: expected 2 columns"),
        (classified, 'label,text\na,"x\ny"\nb,one, two\n', "line 4: .* needs quotes"),
        (classified, 'label,text\na,"open\nb,two\n', "line 2: its quotes"),
        (classified, "a" + " x" * (MAX_TASK_TOKENS + 1), "line 1: .* limit of 5,000"),
        (classified, "label,text\n", "no examples"),
        (classified, '[{"text": "a", "label": "b"}, {"text": "c"}]', "record 2: it has no"),
        (classified, '{"text": "a", "label": ["b", "c"]}', "line 1: .* several labels"),
        (classified, "".join(f"{i}\tsome text {i}\n" for i in range(9)), "occur only once"),
        (classified, "1,a b,x\n2,c d,y\n3,e f,x\n", "not clear which column"),
        (tagged, "a\tO\nb\tO\n\nc\n", "line 4: expected 2 columns"),
        (tagged, "1" + "\t_" * 9 + "\n2\tshort\n", "line 2: expected CoNLL-U"),
        (tagged, "sentence,word,tag\n1,a,O\n,,\n1,b,O", "line 4: sentence 1 goes on after"),
        (tagged, "\n \n", "no examples"),
        (tagged, "O\ta\nO\tb\n\nB\tc\n", "does not look like words"),
        (tagged, "Wort\tEtikett\na\tO\n\nb\tO\n", "may be a header"),
        (tagged, "word,pos,ner\na,N,O\n\nb,N,O\n", "could be 'ner' or 'pos'"),
        (tagged, "doc,word,tag\n1,a,O\n2,b,O\n", "where sentences end"),
        (tagged, '{"tokens": ["a", "b"], "tags": ["O"]}', "line 1: .* 2 words and 1 tags"),
        (tagged, "".join(f"w{i}\tT{i}\n\n" for i in range(5001)), "5,001 different labels"),
        (read_senses, "a%1\t0\tx\na%1\t2\tx y\n", "line 2: the index is past"),
        (read_senses, "a%1\t0\tx\na%1\t-1\tx y\n", "line 2: expected lemma"),
    ],
    ids=range(21),
)
def test_a_malformed_file_is_refused_with_its_cause(tmp_path, read, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(BilmError, match=message):
        read(tmp_path / "file")


@pytest.mark.parametrize(
    "text, words",
    [
        ("#sent_id=1\na O\nb O", [["a", "b"]]),
        ("#begin document x\n#\na O\nb O", [["a", "b"]]),
        ("# CNN_7\na O\nb O\n\n# CNN_8\nc O", [["a", "b"], ["c"]]),
        ("# id 1\tlanguage=en\n#tag\tO\nb\tO", [["#tag", "b"]]),
        ("# 0\na 1\n\nb 0\nc 1", [["#", "a"], ["b", "c"]]),
        ("#\t#\n5\tCD\n\n6\tCD\n7\tCD", [["#", "5"], ["6", "7"]]),
        ("# sym\n5 num\n\n6 num\n# sym", [["#", "5"], ["6", "#"]]),
    ],
)
def test_tuning_and_predicting_agree_on_which_hash_signs_are_comments(text, words, tmp_path):
    (path := tmp_path / "a.conll").write_text(text)
    assert [own for own, _ in tagged(path, 1, 2)] == words
    assert [x.tokens for x in TagReader().read_inputs(path)] == words


def test_a_long_conll_file_loses_no_sentence_after_its_sample(tmp_path):
    (path := tmp_path / "a.conll").write_text(
        "".join(f"# id {i}\nw{i} O\nb O\n\n" for i in range(6000))
    )
    assert [x.tokens for x in TagReader().read_inputs(path)] == [
        [f"w{i}", "b"] for i in range(6000)
    ]
