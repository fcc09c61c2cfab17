"""Reducers: a coefficient per token, fixed over the whole update, so that micro-batches and ranks only add up."""

from typing import Any, ClassVar

import attrs
import numpy as np

from lossdsl.custom import CustomFunction
from lossdsl.parts import Part, param, positive
from lossdsl.tokens import Floats, Ints, Mask


@attrs.frozen
class Reducer(Part):
    """`reduce`: how a term's tokens add up. Rollouts and groups with no selected token are not counted."""

    registry: ClassVar[dict[str, type[Any]]] = {}

    def __call__(self, mask: Mask, rollout_index: Ints, group_index: Ints) -> Floats | float:
        """A coefficient for each selected token, of which there is at least one. The arrays cover one update."""
        raise NotImplementedError


def _count(index: Ints) -> int:
    return int(np.count_nonzero(np.bincount(index)))


def _mean_of_means(index: Ints) -> Floats:
    sizes = np.bincount(index)
    return 1 / (sizes[index] * float(np.count_nonzero(sizes)))


@attrs.frozen
class TokenMean(Reducer):
    """The mean over all selected tokens."""

    tag = "token_mean"

    def __call__(self, mask: Mask, rollout_index: Ints, group_index: Ints) -> float:
        return 1 / int(np.count_nonzero(mask))


@attrs.frozen
class TokenSum(Reducer):
    """The sum over all selected tokens."""

    tag = "token_sum"

    def __call__(self, mask: Mask, rollout_index: Ints, group_index: Ints) -> float:
        return 1.0


@attrs.frozen
class SequenceMean(Reducer):
    """The mean over rollouts of each one's token mean."""

    tag = "sequence_mean"

    def __call__(self, mask: Mask, rollout_index: Ints, group_index: Ints) -> Floats:
        return _mean_of_means(rollout_index[mask])


@attrs.frozen
class SequenceSum(Reducer):
    """The mean over rollouts of each one's token sum."""

    tag = "sequence_sum"

    def __call__(self, mask: Mask, rollout_index: Ints, group_index: Ints) -> float:
        return 1 / _count(rollout_index[mask])


@attrs.frozen
class GroupMean(Reducer):
    """The mean over prompts of each one's token mean."""

    tag = "group_mean"

    def __call__(self, mask: Mask, rollout_index: Ints, group_index: Ints) -> Floats:
        return _mean_of_means(group_index[mask])


@attrs.frozen
class FixedLength(Reducer):
    """The mean over rollouts of each one's token sum, divided by a constant."""

    tag = "fixed_length"
    length: int = param(doc="The constant, usually the longest response allowed.", check=positive)

    def __call__(self, mask: Mask, rollout_index: Ints, group_index: Ints) -> float:
        return 1 / (_count(rollout_index[mask]) * self.length)


@attrs.frozen(slots=False)
class CustomReducer(CustomFunction, Reducer):
    """Returns a coefficient per token of the update. Those off the mask are ignored."""

    tag = "custom"
    offers = ("mask", "rollout_index", "group_index")

    def __call__(self, mask: Mask, rollout_index: Ints, group_index: Ints) -> Floats:
        returned = self.call(mask=lambda: mask, rollout_index=lambda: rollout_index, group_index=lambda: group_index)
        return self.require_finite(self.as_array(returned, len(mask), "token of the update")[mask])
