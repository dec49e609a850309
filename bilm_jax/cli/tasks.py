"""`bilm finetune`, `predict` and `assess`."""

import argparse
import itertools
import json
import math
from dataclasses import asdict

import bilm_jax
from bilm_jax.cli import arguments as shared
from bilm_jax.runtime.devices import use_compilation_cache


def add_commands(commands: "shared.Commands") -> None:
    parser = shared.add_command(commands, "finetune", _finetune, "train a classifier or a tagger")
    add = parser.add_argument
    shared.add_model(parser, optional=True)
    add("--task", required=True, choices=["classify", "tag"], help="label sentences, or words")
    add("--train", required=True, metavar="FILE")
    add("--valid", metavar="FILE", help="to choose the best epoch (default: the last)")
    add("--test", metavar="FILE", help="scored once, at the end")
    add("--out", required=True, metavar="DIR", help="a new folder for the task model")
    add("--mode", choices=["frozen", "lora", "full", "none"], default="frozen",
        help="keep the biLM (the default), add adapters, tune it all, or omit it")  # fmt: skip
    add("--mix-output", action="store_true", help="add a second mix after the task's BiLSTM")
    add("--examples", type=shared.positive, metavar="N", help="train on a random N only")
    add("--epochs", type=shared.positive, metavar="N", help="default: 6, or more for few examples")
    add("--batch", type=shared.positive, metavar="N", help="sentences in a step (default: 32)")
    add("--learning-rate", type=_rate, metavar="X", help="the task model's peak (default: 0.003)")
    shared.add_seed(parser, "of the weights, the order, dropout and --examples")
    shared.add_columns(parser)
    shared.add_encoding(parser)
    shared.add_json(parser)

    parser = shared.add_command(commands, "predict", _predict, "label each line of a text")
    parser.add_argument("task_model", metavar="DIR", help="made by `bilm finetune`")
    parser.add_argument("text", metavar="TEXT", help=shared.TEXT_HELP)
    parser.add_argument("--json", action="store_true", help="print a JSON object for each line")
    shared.add_reading(parser)

    parser = shared.add_command(commands, "assess", _assess, "score a task model on labelled text")
    parser.add_argument("task_model", metavar="DIR", help="made by `bilm finetune`")
    parser.add_argument("file", metavar="FILE", help="labelled as for `bilm finetune`")
    shared.add_columns(parser)
    shared.add_encoding(parser)
    shared.add_json(parser)


def _rate(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _finetune(arguments: argparse.Namespace) -> None:
    use_compilation_cache()
    files = "train", "valid", "test", "out", "encoding", "text_column", "label_column"
    model = "step", "options", "tokenizer", "task", "mode", "mix_output"
    training = "examples", "epochs", "batch", "learning_rate", "seed"
    options = shared.options(arguments, *files, *model, *training)
    result = bilm_jax.finetune(arguments.model, **options)
    lines = [f"Wrote the model of epoch {result.epoch} to {arguments.out}"]
    for scores, name in ((result.valid, "Validation"), (result.test, "Test")):
        if scores:
            lines.append(f"{name}: {_percentages(scores)}")
    lines += _by_type(result.test_by_type or {})
    for mix, place in zip(result.mixes, ("input", "output"), strict=False):
        weights = ", ".join(f"{weight:.2f}" for weight in mix.weights)
        lines.append(f"Layer weights at the {place}: {weights}, times {mix.gamma:.2f}")
    shared.show(arguments, asdict(result), "\n".join(lines))


def _assess(arguments: argparse.Namespace) -> None:
    use_compilation_cache()
    options = shared.options(arguments, "encoding", "text_column", "label_column")
    result = bilm_jax.load_task(arguments.task_model).evaluate(arguments.file, **options)
    lines = [_percentages(result.overall), *_by_type(result.by_type)]
    shared.show(arguments, result._asdict(), "\n".join(lines))


def _percentages(scores: dict[str, float]) -> str:
    shown = {k.replace("_", " ").replace("f1", "F1"): x for k, x in scores.items() if k != "count"}
    return ", ".join(f"{name} {x:.1%}" for name, x in shown.items())


def _by_type(scores: dict[str, dict[str, float]]) -> list[str]:
    return [f"  {name} ({own['count']:,}): {_percentages(own)}" for name, own in scores.items()]


def _predict(arguments: argparse.Namespace) -> None:
    sources = shared.sources([arguments.text], arguments)
    from bilm_jax.tasks.task_model import Tagged
    from bilm_jax.text.sources import read_all

    use_compilation_cache()
    lines = itertools.chain.from_iterable(read_all(sources))
    for result in bilm_jax.load_task(arguments.task_model).predict(lines):
        if arguments.json:
            print(json.dumps(result._asdict()))
        elif isinstance(result, Tagged):
            print("".join(f"{token}\t{tag}\n" for token, tag in zip(*result, strict=True)))
        else:
            print(result.label or "")
