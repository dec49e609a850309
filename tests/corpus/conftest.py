import pytest

from bilm_jax.corpus.store import open_corpus


@pytest.fixture
def prepared(bilm, tmp_path):
    """Runs `bilm prepare`, and returns the corpus or else the failure."""

    def run(*arguments):
        out = tmp_path / f"corpus{len(list(tmp_path.glob('corpus*')))}"
        run.result = bilm("prepare", *arguments, "--out", out, "--json")
        return open_corpus(out) if run.result.code == 0 else run.result

    return run


@pytest.fixture
def text_file(tmp_path):
    def write(lines, name="text.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return path

    return write
