"""`bilm prepare`'s CPU time and peak memory, by format, against an older checkout, and with
`--deduplicate`: python -m benchmarks.preparing TEXT --work DIR [--older CHECKOUT] [--only CASE...]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

_ROW_GROUP = 100_000
_COPIES = 4
_SHORT_SENTENCES = 4_000_000, 16_000_000


def write_inputs(text: Path, work: Path) -> None:
    lines = text.read_text("utf-8").splitlines()
    with (work / "text.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": line}) + "\n" for line in lines)
    for name, copies in (("text", 1), ("larger", _COPIES)):
        pq.write_table(pa.table({"text": lines * copies}), work / f"{name}.parquet", _ROW_GROUP)
    for count in _SHORT_SENTENCES:  # all distinct, and of few word types
        with (work / f"distinct-{count}.txt").open("w") as file:
            file.writelines(f"{i // 4000} {i % 4000}\n" for i in range(count))


def measure(checkout: Path, work: Path, *arguments: object) -> dict[str, float]:
    out = work / "corpus"
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-m", "bilm_jax", "prepare", *map(str, arguments), "--out", str(out)]
    began = time.monotonic()
    process = subprocess.Popen(command, cwd=checkout, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed.")
    return {
        "seconds": round(time.monotonic() - began, 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=os.path.abspath)
    parser.add_argument("--work", required=True, type=os.path.abspath)
    parser.add_argument("--older", type=Path)
    parser.add_argument("--only", nargs="+", help="these cases, in this order")
    given = parser.parse_args()
    work = Path(given.work)
    if not work.exists():
        work.mkdir()
        # A child's peak memory starts from its parent's, which must therefore stay small.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_inputs, Path(given.text), work).result()

    cases = {name: [work / name] for name in ("text.jsonl", "text.parquet", "larger.parquet")}
    cases["plain"] = [given.text]
    if given.older:
        cases["older"] = [given.text]
    for count in _SHORT_SENTENCES:
        cases[f"distinct-{count}"] = [work / f"distinct-{count}.txt"]
        cases[f"deduplicate-{count}"] = [work / f"distinct-{count}.txt", "--deduplicate"]
    for name in given.only or cases:
        checkout = given.older if name == "older" else Path(__file__).parents[1]
        print(name, json.dumps(measure(checkout, work, *cases[name])), flush=True)


if __name__ == "__main__":
    main()
