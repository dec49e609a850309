import pytest

from bilm_jax.errors import BilmError
from bilm_jax.text.reader import ReadOptions
from bilm_jax.text.sources import file_source, read_all
from bilm_jax.text.vocabulary import read_word_list
from tests import tiny

TOKENS = tiny.FIXTURES / "inputs/tokens"


def texts(path, field="text"):
    return [
        x for block in read_all([file_source(path, ReadOptions(text_field=field))]) for x in block
    ]


@pytest.mark.parametrize(
    "name, content, field",
    [
        ("a.csv", 'id,text\n1,"a b, c"\n2,d\n', "text"),
        ("no-suffix", 'id,text\n1,"a b, c"\n2,d\n', "text"),
        ("a.CSV", 'My texts;\n;\n"Body";Row id\na b, c;1\nd;2', "body"),
        ("a.tsv", "text\tid\na b, c\t1\nd\n", "text"),
        ("a.csv", 'text\n"a b, c"\nd\n', "text"),
        ("a.csv", '1,"a b, c"\n2,d\n', "2"),
        ("a.csv", "a b, c\nd\n", "text"),
    ],
)
def test_a_table_gives_its_text_column_alone(name, content, field, tmp_path):
    (tmp_path / name).write_text(content)
    assert texts(tmp_path / name, field) == ["a b, c", "d"]


@pytest.mark.parametrize(
    "line", ["well, text, and more", "[a] b", '["No"] he said', "{ a }", "a,b"]
)
def test_prose_stays_prose(line, tmp_path):
    (tmp_path / "a.txt").write_text(f"{line}\n{line}")
    assert texts(tmp_path / "a.txt") == [line, line]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.txt", (TOKENS / "array.json").read_text(), "JSON document"),
        ("a.txt", '[\n  {\n    "text": "a"', "JSON document"),
        ("a.json", '["a b", "c"]', "JSON document"),
        ("a.csv", "id,body\n1,a\n", "--text-field"),
        ("a.csv", "id,text\n1,a, b\n", "line 2: .* needs quotes"),
    ],
)
def test_any_other_structure_is_refused(name, content, cause, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(BilmError, match=cause):
        texts(tmp_path / name)


def test_a_conll_file_gives_its_words(tmp_path):
    (tmp_path / "a.conll").write_text(
        "-DOCSTART- O\n\n# id 1\nNew York\tB-LOC\n\n\n# O\nb O\n\n1 c O\n2 d O"
    )
    assert [x.tokens for x in texts(tmp_path / "a.conll")] == [["New York"], ["#", "b"], ["c", "d"]]


def test_a_vocabularys_header_is_not_a_word(tmp_path):
    assert read_word_list(TOKENS / "vocab-header.csv") == ["the", "of"]
    for content in (
        "Word\tCount\nthe\t8\nof\t4",
        "n;word\n8;the\n4;of",
        '"w","n"\n"the",8\n"of",4',
    ):
        (tmp_path / "vocab").write_text(content)
        assert read_word_list(tmp_path / "vocab") == ["the", "of"]
    (tmp_path / "vocab").write_text('{\n"the": 0,\n"of": 1\n}')
    with pytest.raises(BilmError, match="is JSON"):
        read_word_list(tmp_path / "vocab")
