"""Proving and timing the train step on the real devices, in each form that they can run."""

import contextlib
import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import jax

from bilm_jax.config.schema import MOST_UNROLLED, Config
from bilm_jax.corpus.mixture import Mixture
from bilm_jax.errors import BilmError
from bilm_jax.ops.compute import Compute, compute_for, has_float8, training_compute
from bilm_jax.parallel.mesh import replicate
from bilm_jax.runtime import devices
from bilm_jax.runtime.processes import gather
from bilm_jax.runtime.watchdog import Watchdog
from bilm_jax.training.policy import Flags
from bilm_jax.training.step import agreement
from bilm_jax.training.step.batches import Batch, Batches
from bilm_jax.training.step.compiling import Float8UnusedError, compile_lowered
from bilm_jax.training.step.state import StateLayout
from bilm_jax.training.step.step import make_step
from bilm_jax.training.step.update import Hyperparameters
from bilm_jax.training.trainer import place_flags

PLAIN = Compute("float32", lstm="plain", plain_convolutions=True)
"""The model as `model/` states it, with none of the fast forms in `ops/`."""

_TIMED_S = 1.0
_MOST_TIMED_STEPS = 100
_CLEARLY_FASTER = 0.97

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TimedStep:
    """The step in one form."""

    compute: Compute
    settings: list[str]
    """The values of `--set` that choose this form. The plain step has none."""
    step_s: float
    difference: agreement.Difference | None
    """Its worst from the plain step."""
    compiled: jax.stages.Compiled

    @property
    def name(self) -> str:
        return _name(self.compute)

    @property
    def agrees(self) -> bool:
        return self.difference is None or self.difference.is_small


@dataclass(frozen=True)
class StepCheck:
    forms: list[TimedStep]
    """The run's own is the first, and the plain one is the last."""
    tokens_per_step: int
    flops_per_step: float

    @property
    def fastest(self) -> TimedStep:
        """Among the forms that agree, and that leave the run's precision as it is."""
        own, *others = (x for x in self.forms if x.agrees and x.settings)
        alike = [x for x in others if x.compute.precision == own.compute.precision]
        best = min([own, *alike], key=lambda form: form.step_s)
        return best if best.step_s < _CLEARLY_FASTER * own.step_s else own


def check_step(config: Config, layout: StateLayout, data: Mixture, watchdog: Watchdog) -> StepCheck:
    """Raises `BilmError` if the run's own form disagrees with the plain one. All processes call
    this together."""
    forms = _forms(config)
    stepper = _Stepper(config, layout, data)
    log.info(f"Compiling the step in {len(forms) + 1} forms")
    with watchdog.expect("compiling the step"):
        programs = stepper.compile([*forms, PLAIN])
    plain_program = programs.pop(PLAIN)
    forms = {compute: forms[compute] for compute in programs}
    with watchdog.expect("checking the step"):
        plain = stepper.probe(plain_program)
        worst = [
            agreement.differences(stepper.probe(program), plain, compute.precision)[0]
            for compute, program in programs.items()
        ]
        del plain
    _require_agreement(forms, worst)
    with watchdog.expect("timing the step"):
        timed = [
            TimedStep(compute, forms[compute], stepper.time(program), difference, program)
            for (compute, program), difference in zip(programs.items(), worst, strict=True)
        ]
        timed.append(TimedStep(PLAIN, [], stepper.time(plain_program), None, plain_program))
    return StepCheck(timed, config.train.tokens_per_step, stepper.batches.shape.flops)


def _forms(config: Config) -> dict[Compute, list[str]]:
    """Returns the settings that choose each form, beginning with the run's own. A kernel that the
    config names stands, and so does a precision."""
    device = jax.local_devices()[0]
    own = training_compute(device, config)
    kernels = [own]
    may_unroll = own.accelerator and config.train.unroll <= MOST_UNROLLED
    if config.cluster.lstm == "auto" and may_unroll and not own.float8_lstm:
        kernels += [replace(own, lstm="scan"), replace(own, lstm="unrolled")]
    forms = {compute: [f"cluster.lstm={compute.lstm}"] for compute in kernels}
    if config.train.precision == "auto" and may_unroll and has_float8(device):
        forms[compute_for(device, "float8")] = ["train.precision=float8", "cluster.lstm=unrolled"]
    is_cpu = not own.accelerator
    if config.train.precision == "auto" and is_cpu and all(gather(devices.bfloat16_instructions())):
        forms[compute_for(device, "bfloat16", own.lstm)] = ["train.precision=bfloat16"]
    return forms


def _name(compute: Compute) -> str:
    return "plain float32" if compute is PLAIN else f"{compute.precision}, {compute.lstm} LSTM"


def _require_agreement(forms: dict[Compute, list[str]], worst: list[agreement.Difference]) -> None:
    own = worst[0]
    if own.is_small:
        return
    sound = [x for x, difference in zip(forms.values(), worst, strict=True) if difference.is_small]
    remedy = (
        f"With --set {' --set '.join(sound[0])} it agrees."
        if sound
        else "Check the devices and their driver, or try --set train.precision=float32."
    )
    raise BilmError(
        f"On these devices the step ({_name(next(iter(forms)))}) disagrees with the plain float32 "
        f"one: the {own.quantity} differs by {own.error:.2%}, and rounding explains at most "
        f"{own.limit:.2%}. Do not train with it. {remedy}"
    )


class _Stepper:
    """Runs compiled steps on the run's real batches."""

    def __init__(self, config: Config, layout: StateLayout, data: Mixture) -> None:
        self._config = config
        self._layout = layout
        self._mesh = layout.table.mesh
        self.batches = Batches(data, config, self._mesh)

    def compile(self, forms: list[Compute]) -> dict[Compute, jax.stages.Compiled]:
        """The first is the run's own, which `Trainer` then finds in the compilation cache."""
        inputs = self.batches.at(0), *self._constants(Hyperparameters.of(self._config))
        steps = (make_step(self.batches.shape, self._layout, compute) for compute in forms)
        lowered = (step.lower(self._layout.abstract, *inputs) for step in steps)

        def compiled(step: jax.stages.Lowered, compute: Compute) -> jax.stages.Compiled | None:
            try:
                return compile_lowered(step, self._config, compute, jax.devices())
            except Float8UnusedError as error:
                if compute == forms[0]:
                    raise
                log.info(f"FP8 is left out. {error}")
                return None

        # Several processes share XLA's autotuning, so they must compile in the same order.
        with ThreadPoolExecutor(len(forms) if jax.process_count() == 1 else 1) as pool:
            programs = list(pool.map(compiled, lowered, forms))
        gather(None)  # hosts compile at different speeds, and start together
        return {form: x for form, x in zip(forms, programs, strict=True) if x is not None}

    def probe(self, step: jax.stages.Compiled) -> agreement.Quantities:
        constants = self._constants(agreement.probing_hyperparameters(self._config))
        batch = self.batches.at(0)
        return agreement.probe(self._layout, lambda state: step(state, batch, *constants))

    def time(self, step: jax.stages.Compiled) -> float:
        """Returns the seconds of a step on the slowest process, the wait for its batch included."""
        constants = self._constants(Hyperparameters.of(self._config))
        state = jax.block_until_ready(self._layout.fresh(self._config.seed))

        def mean_seconds(batches: Iterator[Batch], count: int) -> float:
            nonlocal state
            began = time.perf_counter()
            running = None
            for _ in range(count):  # as in training, one step runs while the next is dispatched
                state, result = step(state, next(batches), *constants)
                jax.block_until_ready(running)
                running = result
            jax.block_until_ready(state)
            return max(gather((time.perf_counter() - began) / count))

        with contextlib.closing(self.batches.starting_at(0)) as batches:
            first_s = mean_seconds(batches, 1)
            if first_s > 10 * _TIMED_S:
                return first_s
            count = round(_TIMED_S / mean_seconds(batches, 1))
            return mean_seconds(batches, min(max(count, 2), _MOST_TIMED_STEPS))

    def _constants(self, hyper: Hyperparameters) -> tuple[object, ...]:
        hyper = jax.tree.map(partial(replicate, self._mesh), hyper)
        return self.batches.spellings, hyper, place_flags(self._mesh, Flags())
