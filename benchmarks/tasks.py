"""The paper's Table 1 on small public sets: six tasks, with and without a frozen biLM.

python -m benchmarks.tasks MODEL DATA WORK

DATA is the folder that holds the files of `SETS`. Each model is trained by `bilm finetune` with its
defaults, but for any flags in `SETS`, and sees only the training and validation files. The models
stay in WORK, so the same command goes on after an interruption.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

import bilm_jax
from bilm_jax.runtime.devices import use_compilation_cache
from bilm_jax.text.reader import ReadOptions

MODES = "none", "frozen"
RESAMPLES = 1000


class DataSet(NamedTuple):
    title: str
    pattern: str
    parts: tuple[str, str, str] = ("train", "dev", "test")
    flags: tuple[str, ...] = ()

    def paths(self, data):
        return [data / self.pattern.format(part) for part in self.parts]


SETS = {
    "qa": DataSet("SQuAD, F1", "tasks/squad-new-wiki/{}.json.xz"),
    "pairs": DataSet("SNLI, accuracy", "tasks/snli/{}.jsonl.xz"),
    "srl": DataSet("MASC, span F1", "tasks/srl-masc/{}.gold_conll.xz"),
    "coref": DataSet("LitBank, CoNLL F1", "tasks/coref-litbank/{}.conll.xz"),
    "tag": DataSet(
        "WNUT-17, span F1",
        "wnut17/{}.gz",
        ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated"),
    ),
    "classify": DataSet("SST-5, accuracy", "sst/stsa.fine.{}.gz", flags=("--epochs=3",)),
}


def train(model, data, out, task, mode, seed):
    """Returns the validation scores, and the CPU seconds and the peak memory of the process."""
    record = out.with_suffix(".json")
    if not record.exists():
        files = SETS[task].paths(data)
        flags = {"task": task, "mode": mode, "seed": seed, "out": out}
        flags |= {"train": files[0], "valid": files[1]}
        command = [sys.executable, "-m", "bilm_jax", "finetune", model, "--json", *SETS[task].flags]
        command += [f"--{flag}={value}" for flag, value in flags.items()]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            printed = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed.")
        cost = {"cpu_s": usage.ru_utime + usage.ru_stime, "peak_gb": usage.ru_maxrss * 1024 / 1e9}
        record.write_text(json.dumps(json.loads(printed) | cost))
    return json.loads(record.read_text())


def resampled_scores(model, examples):
    """The score, and then its value on each bootstrap sample. Whole groups are drawn, such as the
    questions on one passage, and every model gets the same samples."""
    counts = model.counts(examples)
    keys = sorted({key for own in counts for key in own})
    by_group = defaultdict(lambda: np.zeros(len(keys)))
    for example, own in zip(examples, counts, strict=True):
        by_group[model.task.group(example)] += [own.get(key, 0) for key in keys]
    groups = len(by_group)
    draws = np.random.default_rng(0).multinomial(groups, [1 / groups] * groups, RESAMPLES)
    totals = np.vstack([np.ones(groups), draws]) @ np.array(list(by_group.values()))
    scores = (model.task.score(dict(zip(keys, own, strict=True))) for own in totals)
    return 100 * np.array([score.overall[model.task.metric] for score in scores])


def with_interval(scores, sign=""):
    low, high = np.percentile(scores[1:], [2.5, 97.5])
    return f"{scores[0]:{sign}.1f} ({low:{sign}.1f} to {high:{sign}.1f})"


def table_row(task, data, folders, costs):
    """`folders` and `costs` have, for each mode, an entry for each seed."""
    examples = (
        bilm_jax.load_task(folders["none"][0]).reader(ReadOptions()).read(SETS[task].paths(data)[2])
    )
    scores = {
        mode: np.array([resampled_scores(bilm_jax.load_task(x), examples) for x in folders[mode]])
        for mode in MODES
    }
    means = {mode: scores[mode].mean(axis=0) for mode in MODES}
    cells = [f"`{task}`", SETS[task].title]
    cells += [with_interval(means[mode]) for mode in MODES]
    cells.append(with_interval(means["frozen"] - means["none"], "+"))
    cells.append("; ".join(", ".join(f"{x:.1f}" for x in scores[mode][:, 0]) for mode in MODES))
    cells.append("; ".join(f"{max(x['cpu_s'] for x in costs[mode]):.0f}" for mode in MODES))
    cells.append(f"{max(x['peak_gb'] for mode in MODES for x in costs[mode]):.1f}")
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=list(SETS), default=list(SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    use_compilation_cache()

    print("| Task | Data, score | Without | With the biLM | Gain | Each seed | CPU seconds | GB |")
    print("|---|---|---|---|---|---|---|---|")
    for task in arguments.tasks:
        folders = defaultdict(list)
        costs = defaultdict(list)
        for mode in MODES:
            for seed in arguments.seeds:
                out = arguments.work / f"{task}-{mode}-{seed}"
                folders[mode].append(out)
                costs[mode].append(train(arguments.model, arguments.data, out, task, mode, seed))
        print(table_row(task, arguments.data, folders, costs), flush=True)


if __name__ == "__main__":
    main()
