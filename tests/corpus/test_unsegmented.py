import pytest

from tests import reference, tiny

CHINESE = (tiny.FIXTURES / "inputs/reported/unsegmented.txt").read_text("utf-8")


@pytest.mark.parametrize(
    "text, flags, is_unsegmented",
    [
        (CHINESE, [], True),
        ("今日は 2 時に駅で友達と会いました。\n", [], True),
        ("วันนี้อากาศดีมาก เราไปสวนสาธารณะกัน\n", [], True),
        ("MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ\n" * 3, [], True),
        (CHINESE, ["--tokenizer", "words"], False),
        ("今天 天气 很 好 。\n中华人民共和国 成立 了 。\n", [], False),
        ("วันนี้ อากาศ ดี มาก\n", [], False),
        (reference.HELDOUT.read_text("utf-8") + "中华人民共和国\n", [], False),
        ("Anna\nBob\n", [], False),
    ],
    ids=range(9),
)
def test_text_without_spaces_draws_a_warning(text, flags, is_unsegmented, bilm, tmp_path):
    (tmp_path / "text").write_text(text, "utf-8")
    result = bilm("prepare", tmp_path / "text", *flags, "--out", tmp_path / "corpus")
    assert result.code == 0 and ("--tokenizer words" in result.err) == is_unsegmented
