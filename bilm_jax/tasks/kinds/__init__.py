"""The table of tasks. Each is the class `TASK` of the file that has its name.

This file imports no JAX, so that the command's help can read it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from bilm_jax.errors import require_choice

if TYPE_CHECKING:
    from bilm_jax.tasks.task import Task

TASKS = {
    "classify": "label a text",
    "tag": "label each word",
    "pairs": "label two texts",
    "qa": "find a question's answer in a passage",
    "srl": "find each predicate's semantic roles",
    "coref": "group the mentions of each entity",
}


def task_named(name: str) -> "type[Task]":
    require_choice("task", name, tuple(TASKS))
    return import_module(f"{__name__}.{name}").TASK
