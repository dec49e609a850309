"""What a person watching sees: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys

from tqdm import tqdm

from bilm_jax.corpus.course import Course
from bilm_jax.runs.run import Record

log = logging.getLogger(__name__)


class Progress:
    def __init__(self, step: int, course: Course, tokens_per_step: int) -> None:
        self._total, self._course, self._tokens = course.total_steps, course, tokens_per_step
        self._bar = None
        if sys.stderr.isatty():
            layout = "{n_fmt}/{total_fmt} |{bar}| {desc}"
            self._bar = tqdm(total=self._total, initial=step, bar_format=layout, dynamic_ncols=True)

    def show(self, record: Record, logged: bool) -> None:
        if self._bar is None and not logged:
            return
        step, speed = record["step"], record["tokens_per_s"]
        left = tqdm.format_interval((self._total - step) * self._tokens / speed)
        line = (
            f"loss {record['loss']:.3f}  {speed:,.0f} tokens/s ({record['utilisation']:.0%})  "
            f"epoch {self._course.epochs(step):.2f}  {left} left"
        )
        if self._bar is None:
            log.info(f"step {step}/{self._total}  {line}")
        else:
            self._bar.set_description_str(line, refresh=False)
            self._bar.update(step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
