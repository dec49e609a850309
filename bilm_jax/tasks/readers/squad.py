"""SQuAD v1.1's JSON."""

import json
from collections.abc import Iterator
from typing import NamedTuple, NotRequired

from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict

from bilm_jax.errors import BilmError
from bilm_jax.text.tables import whole_characters


class _Answer(TypedDict):
    text: str
    answer_start: int


class _Question(TypedDict):
    question: str
    id: NotRequired[str | int]
    answers: NotRequired[list[_Answer]]


class _Paragraph(TypedDict):
    context: str
    qas: list[_Question]


class _Article(TypedDict):
    paragraphs: list[_Paragraph]


class _File(TypedDict):
    data: list[_Article]


class Question(NamedTuple):
    id: str
    text: str
    passage: str
    answers: list[tuple[int, str]]
    """Each one's offset in the passage, and its text."""


def squad_questions(lines: list[str], name: str) -> Iterator[Question]:
    paragraphs = (x for article in _parsed(lines, name)["data"] for x in article["paragraphs"])
    number = 0
    for paragraph in paragraphs:
        passage = whole_characters(paragraph["context"])
        for asked in paragraph["qas"]:
            number += 1
            given = asked.get("answers", [])
            answers = [(x["answer_start"], whole_characters(x["text"])) for x in given]
            text = whole_characters(asked["question"])
            yield Question(str(asked.get("id", number)), text, passage, answers)


def _parsed(lines: list[str], name: str) -> _File:
    expected = "It must be one object, with data, paragraphs, context and qas"
    try:
        return TypeAdapter(_File).validate_python(json.loads("\n".join(lines)))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "the top"
        problem = f"at {key}, {first['msg'].lower()}"
    except ValueError as error:
        problem = str(error)
    except RecursionError:
        problem = "it is nested too deeply"
    raise BilmError(f"{name} is not SQuAD's JSON: {problem}. {expected}.")
