"""The keys of an `[[envs]]` entry, by type. `lossdsl.train.environments` runs them."""

from pathlib import Path
from typing import Any, ClassVar, Literal

import attrs

from lossdsl.filters.batch import BatchFilter
from lossdsl.parts import Part, non_empty, param, positive

TrainingMode = Literal["rl", "sft", "opd"]


@attrs.frozen
class EnvSpec(Part):
    """A source of rollouts, and how its objective differs from the run's."""

    registry: ClassVar[dict[str, type[Any]]] = {}
    default_tag = "dataset"

    id: str = param(doc="The name that its rollouts carry as `env`.", check=non_empty)
    enabled_losses: tuple[str, ...] | None = param(None, doc="The run's terms that apply here. Default: all.")
    loss_overrides: dict[str, dict[str, Any]] = param(factory=dict, doc="Changes to terms, by name.")
    losses: tuple[dict[str, Any], ...] = param((), doc="Overlays for this environment alone.")
    advantage: dict[str, Any] = param(factory=dict, doc="Changes to `[advantage]`.")
    batch_filters: tuple[BatchFilter, ...] | None = param(None, doc="In place of `batch.filters`.")
    training_mode: TrainingMode | None = param(None, doc="In place of the run's.")
    group_size: int | None = param(None, doc="In place of `batch.group_size`.", check=positive)
    mix: float | None = param(None, doc="Its relative share of the prompts. Default: by rows.", check=positive)
    eval_only: bool = param(False, doc="Evaluate on it, and never train.")

    @property
    def declared_tools(self) -> frozenset[str] | None:
        """Every tool name that its rollouts can hold, or None when that cannot be known."""
        return None

    @property
    def declared_flags(self) -> frozenset[str] | None:
        """Every flag that its rollouts can hold, or None when that cannot be known."""
        return None


@attrs.frozen
class ReplayEnv(EnvSpec):
    """Trains on a rollout file, groups in file order. It never refills, and needs no sampler or tokenizer."""

    tag = "replay"
    path: Path = param(doc="The rollout file.")


@attrs.frozen
class SampledEnv(EnvSpec):
    """An environment whose rollouts the policy samples."""

    shuffle: bool = param(True, doc="Draw prompts in a new seeded order each epoch.")
    temperature: float | None = param(None, doc="In place of `sampler.temperature`.", check=positive)
    max_prompt_tokens: int = param(4096, doc="The longest opening prompt.", check=positive)
    max_response_tokens: int = param(1024, doc="The most tokens sampled in one turn.", check=positive)
    long_prompts: Literal["refuse", "drop", "cut"] = param("refuse", doc="What to do with a longer prompt.")


@attrs.frozen
class DatasetEnv(SampledEnv):
    """Prompts from a data set, scored by reward functions."""

    tag = "dataset"
    path: Path | None = param(None, doc="The data.")
