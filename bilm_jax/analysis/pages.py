"""Self-contained pages and pictures. Users' text is escaped, and a page can load or run nothing."""

import jinja2
from etils import epath

from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike, is_remote, locate, replace_file

MAKER = "bilm-jax page"
"""Stands near the start of every file written here, so that no other file is ever replaced."""


def render(template: str, **values: object) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("bilm_jax.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = templates.get_template(template).render(maker=MAKER, **values)
    return page.encode(errors="replace")


def check_target(out: PathLike, *suffixes: str) -> epath.Path:
    path = locate(out)
    if path.suffix.lower() not in suffixes:
        raise BilmError(f"--out {out}: the name must end in {' or '.join(suffixes)}.")
    if path.exists():
        with path.open("rb") as file:
            if MAKER.encode() not in file.read(1024):
                raise BilmError(f"{out} exists and bilm did not draw it. Choose another --out.")
    return path


def write(path: epath.Path, content: bytes) -> None:
    if not is_remote(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, content)
