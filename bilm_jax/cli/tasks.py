"""`bilm finetune` and `bilm predict`."""

import argparse
import json
import math
from dataclasses import fields
from typing import Any

from bilm_jax.cli import arguments as shared


def add_commands(commands: Any) -> None:
    parser = shared.add_command(commands, "finetune", _finetune, "train a classifier or a tagger")
    add = parser.add_argument
    shared.add_model(parser, optional=True)
    add("--task", required=True, choices=["classify", "tag"], help="label sentences, or words")
    add("--train", required=True, metavar="FILE")
    add("--valid", metavar="FILE", help="to choose the best epoch (default: the last)")
    add("--test", metavar="FILE", help="scored once, at the end")
    add("--out", required=True, metavar="DIR", help="a new folder for the task model")
    add("--mode", choices=["frozen", "full", "none"], default="frozen",
        help="leave the biLM as it is (the default), tune it too, or do without it")  # fmt: skip
    add("--mix-output", action="store_true", help="add a second mix after the task's BiLSTM")
    add("--examples", type=shared.positive, metavar="N", help="train on a random N only")
    add("--epochs", type=shared.positive, metavar="N", help="default: 6, or more for few examples")
    add("--batch", type=shared.positive, metavar="N", help="sentences in a step (default: 32)")
    add("--learning-rate", type=_rate, metavar="X", help="the task model's peak (default: 0.003)")
    shared.add_seed(parser, "of the weights, the order, dropout and --examples")
    shared.add_encoding(parser)
    shared.add_json(parser)

    parser = shared.add_command(commands, "predict", _predict, "label each line of a text")
    parser.add_argument("task_model", metavar="DIR", help="made by `bilm finetune`")
    parser.add_argument("text", metavar="TEXT", help=shared.TEXT_HELP)
    parser.add_argument("--json", action="store_true", help="print a JSON object for each line")
    shared.add_reading(parser)


def _rate(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _finetune(arguments: argparse.Namespace) -> None:
    from bilm_jax.cluster.runtime import use_compilation_cache

    shared.encoding(arguments)
    from bilm_jax.downstream.finetune import FinetuneRequest, finetune

    use_compilation_cache()
    given = {field.name: vars(arguments)[field.name] for field in fields(FinetuneRequest)}
    request = FinetuneRequest(**{name: x for name, x in given.items() if x is not None})
    result = finetune(shared.stored_model(arguments) if arguments.model else None, request)
    lines = [f"Wrote the model of epoch {result['epoch']} to {arguments.out}"]
    for part, name in (("valid", "Validation"), ("test", "Test")):
        if result[part]:
            figures = (f"{key.replace('_f', ' F')} {x:.1%}" for key, x in result[part].items())
            lines.append(f"{name}: {', '.join(figures)}")
    for mix, place in zip(result["mixes"], ("input", "output"), strict=False):
        weights = ", ".join(f"{weight:.2f}" for weight in mix["weights"])
        lines.append(f"Layer weights at the {place}: {weights}, times {mix['gamma']:.2f}")
    shared.show(arguments, result, "\n".join(lines))


def _predict(arguments: argparse.Namespace) -> None:
    sources = shared.sources([arguments.text], arguments)
    from bilm_jax.cluster.runtime import use_compilation_cache
    from bilm_jax.downstream.task_model import TaskModel

    use_compilation_cache()
    for record in TaskModel.load(arguments.task_model).predict(sources):
        if arguments.json:
            print(json.dumps(record))
        elif "tags" in record:
            pairs = zip(record["tokens"], record["tags"], strict=True)
            print("".join(f"{token}\t{tag}\n" for token, tag in pairs))
        else:
            print(record["label"] or "")
