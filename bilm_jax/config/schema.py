"""Every setting, with its type and range. The defaults are the paper's recipe."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(gt=0, lt=2**31, strict=True)]
Natural = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class EncoderConfig(Section):
    character_dim: Count = 16
    max_characters: Annotated[int, Field(ge=3, le=1000)] = 50
    filters: Annotated[tuple[tuple[Count, Count], ...], Field(min_length=1)] = (
        (1, 32), (2, 32), (3, 64), (4, 128), (5, 256), (6, 512), (7, 1024),
    )  # fmt: skip
    activation: Literal["relu", "tanh"] = "relu"
    highways: Natural = 2

    @property
    def channels(self) -> int:
        return sum(channels for _, channels in self.filters)

    @property
    def widest(self) -> int:
        return max(width for width, _ in self.filters)

    @model_validator(mode="after")
    def _filters_fit(self) -> Self:
        if self.widest > self.max_characters:
            raise ValueError(
                f"a filter of width {self.widest} is wider than max_characters "
                f"({self.max_characters})"
            )
        return self


class LSTMConfig(Section):
    layers: Count = 2
    cells: Count = 4096
    dim: Count = 512
    cell_clip: Positive | None = 3.0
    projection_clip: Positive | None = 3.0
    residual: bool = True

    @property
    def projects(self) -> bool:
        return self.cells != self.dim


class ModelConfig(Section):
    encoder: EncoderConfig = EncoderConfig()
    lstm: LSTMConfig = LSTMConfig()


class SoftmaxConfig(Section):
    negatives: Count | None = 8192
    block_rows: Count | None = 128
    initial_bias: Literal["zero", "unigram"] = "zero"


class OptimizerConfig(Section):
    name: Literal["adagrad", "adam"] = "adagrad"
    learning_rate: Positive = 0.2
    table_learning_rate: Positive | None = None
    initial_accumulator: Positive = 1.0
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.998)
    table_memory: Fraction = 0.92
    clip_norm: Positive | None = 10.0
    warmup_steps: Natural = 0
    decay_to: Fraction = 1.0
    decay_steps: Count | None = None


class TrainConfig(Section):
    steps: Count | None = None
    epochs: Positive | None = None
    global_batch: Count = 384
    unroll: Count = 20
    dropout: BelowOne = 0.1
    state_resets: Fraction = 0.0
    shuffle: bool = True
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    target_perplexity: Positive | None = None
    max_minutes: Positive | None = None
    max_skipped_steps: Count = 10
    softmax_only_steps: Natural | None = None

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch * self.unroll

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or max(1, round((self.epochs or 10) * steps_per_epoch))

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class LogConfig(Section):
    every_steps: Count = 100
    tensorboard: bool = True
    profile_steps: tuple[Count, Count] | None = None

    @model_validator(mode="after")
    def _profile_is_a_range(self) -> Self:
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ValueError("profile_steps is [first, last], so the first cannot be larger")
        return self


class EvalConfig(Section):
    every_steps: Natural = 10_000
    max_targets: Count | None = 200_000


class CheckpointConfig(Section):
    every_steps: Natural = 10_000
    every_minutes: Positive | None = 30.0
    keep: Count = 3


class ClusterConfig(Section):
    timeout_s: Annotated[float, Field(ge=5, allow_inf_nan=False)] = 60.0
    deterministic: bool = False
    microbatches: Count = 1


class Config(Section):
    seed: Natural = 0
    inherit_model: bool = False
    model: ModelConfig = ModelConfig()
    softmax: SoftmaxConfig = SoftmaxConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    log: LogConfig = LogConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()

    @model_validator(mode="after")
    def _target_is_measured(self) -> Self:
        if self.train.target_perplexity and not self.eval.every_steps:
            raise ValueError("train.target_perplexity needs eval.every_steps above 0")
        return self
