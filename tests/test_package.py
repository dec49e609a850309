"""The public surface, the layering, and the docs' account of the settings."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import bilm_jax
from bilm_jax.cli.main import make_parser
from bilm_jax.config.keys import settings_of
from bilm_jax.config.schema import Config

TOP = Path(__file__).parents[1]
PAGES = [TOP / "README.md", *sorted(TOP.glob("docs/*.md"))]
LAYERS = [
    *("config", "text", "corpus", "model", "cluster", "storage", "torch"),
    *("inference", "training", "launch", "downstream", "cli"),
]


def test_the_public_names():
    assert bilm_jax.__all__ == ["BilmError", "Elmo", "Model", "ScalarMix", "batch_to_ids", "load"]
    assert all(callable(getattr(bilm_jax, name)) for name in bilm_jax.__all__)


def test_help_starts_without_jax():
    command = [sys.executable, "-X", "importtime", "-m", "bilm_jax", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "prepare" in result.stdout and " jax\n" not in result.stderr


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_folder_imports_only_from_those_before_it(layer):
    for path in (TOP / "bilm_jax" / layer).glob("*.py"):
        imports = (
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
        )
        used = {n.module.split(".")[1] for n in imports if n.module.startswith("bilm_jax.")}
        assert not used & set(LAYERS[LAYERS.index(layer) + 1 :]), path


def test_every_setting_is_documented():
    documented = re.findall(r"^\| `([\w.]+)` \|", (TOP / "docs/configuration.md").read_text(), re.M)
    assert settings_of(Config()).keys() <= set(documented)


def test_every_documented_command_parses():
    pages = "\n".join(path.read_text() for path in PAGES)
    commands = re.findall(r"^bilm (.*)", pages.replace("\\\n", " "), re.M)
    assert len(commands) > 20
    for command in commands:
        assert make_parser().parse_args(shlex.split(command, comments=True)).run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_page_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([\w/.]*)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (name or page.name)).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert anchor in ["", *anchors]
