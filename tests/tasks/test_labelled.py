import gzip

import pytest

from bilm_jax.errors import BilmError
from bilm_jax.tasks.labelled import MAX_TASK_TOKENS, read_classified, read_senses, read_tagged
from bilm_jax.text.tokenizers import Tokenizer

CLASSIFIED = [(["good", ",", "very", "good"], ["pos"]), (['"', "bad", '"', "film"], ["neg"])]
TAGGED = [(["Café", ",", '"'], ["B-place", "O", "O"]), (["#", "1"], ["O", "O"])]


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
        'pos\tgood , very good\n\nneg\t" bad " film\t\n',
        'label\ttext\npos\tgood , very good\nneg\t""" bad "" film"\n',
        'label\ttext\npos\t"good\t,\nvery good"\nneg\t""" bad "" film"\n',
        'good , very good\tpos\n" bad " film\tneg\n',
        'pos,"good , very good"\nneg,""" bad "" film"\n,\n',
        'id,Sentence,Label\n1,"good ,\nvery good",pos\n2,""" bad "" film",neg\n',
        'label;text\npos;good , very good\nneg;""" bad "" film"\n',
    ]:
        assert read_classified(saved(text), Tokenizer()) == CLASSIFIED, text


def test_commas_in_the_sentences_do_not_make_a_csv_file(saved):
    examples = read_classified(saved("1 well , fine\n0 no, never\n1 costs 1,000\n"), Tokenizer())
    assert [example.labels for example in examples] == [["1"], ["0"], ["1"]]


def test_tagged_words_in_every_layout(saved):
    def conllu(number, word, tag):
        return "\t".join([number, word, "_", tag, *"______"]) + "\n"

    for text in [
        'Café\tB-place\n,\tO\n"\tO\n\t\n#\tO\n1\tO\n',
        '-DOCSTART- -X- O\n\nCafé NN B-place\n, , O\n" " O\n\n\n# # O\n1 CD O\n',
        'token,tag\nCafé,B-place\n",",O\n"""",O\n,\n#,O\n1,O',
        'tag\tword\nB-place\tCafé\nO\t,\nO\t""""\n\nO\t#\nO\t1\n',
        "# text = x\n"
        + conllu("1-2", "Café,", "_")
        + "".join(map(conllu, "123", *TAGGED[0]))
        + conllu("3.1", "gone", "VERB")
        + "\n"
        + "".join(map(conllu, "12", *TAGGED[1])),
    ]:
        assert read_tagged(saved(text)) == TAGGED, text


def test_senses_with_or_without_a_header(saved):
    rows = "bank%1:17:01::\t1\tthe bank , wet\nwet%5:00:00::\t3\tthe bank , wet\n"
    for text in (rows, "sense\tindex\tsentence\n" + rows):
        uses = read_senses(saved(text))
        assert [(u.lemma, u.words[u.position]) for u in uses] == [
            ("bank%1", "bank"),
            ("wet%3", "wet"),
        ]


def classified(path):
    return read_classified(path, Tokenizer())


@pytest.mark.parametrize(
    "read, text, message",
    [
        (classified, "a\tone two\nb\tthree\nc\n", "line 3: expected a label and a text"),
        (classified, 'label,text\na,"x\ny"\nb,one, two\n', "line 4: .* needs quotes"),
        (classified, 'label,text\na,"open\nb,two\n', "line 2: its quotes"),
        (classified, "a" + " x" * (MAX_TASK_TOKENS + 1), "line 1: .* limit of 5,000"),
        (classified, "label,text\n", "no examples"),
        (read_tagged, "a\tO\nb\tO\n\nc\n", "line 4: expected a word and its tag"),
        (read_tagged, "1" + "\t_" * 9 + "\n2\tshort\n", "line 2: expected CoNLL-U"),
        (read_tagged, "\n \n", "no examples"),
        (read_tagged, "".join(f"O\tword{i}\n\n" for i in range(5001)), "5,001 different labels"),
        (read_senses, "a%1\t0\tx\na%1\t2\tx y\n", "line 2: the index is past"),
        (read_senses, "a%1\t0\tx\na%1\t-1\tx y\n", "line 2: expected lemma"),
    ],
    ids=range(11),
)
def test_a_malformed_row_is_named_by_its_line(tmp_path, read, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(BilmError, match=message):
        read(tmp_path / "file")
