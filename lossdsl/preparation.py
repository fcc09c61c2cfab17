"""From an annotation to one batch per optimizer update, with each term's denominator fixed."""

import random

import attrs
import numpy as np

from lossdsl.annotation import Annotation
from lossdsl.batch import Batch, Selection, Totals
from lossdsl.errors import RolloutError
from lossdsl.rollouts import SCORE_FIELDS
from lossdsl.tokens import Floats, Ints


def prepare_updates(annotation: Annotation, updates: int, seed: int, *, old_is_current: bool) -> list[Batch]:
    """The rollouts that train, their groups dealt into at most `updates` batches, and always at least one.

    With `old_is_current`, cores and hooks read the live logprobs, detached, as `old_logprobs`.
    """
    tokens = annotation.tokens
    for index in np.flatnonzero(annotation.trains).tolist():
        if (rollout := tokens.rollouts[index]).temperature == 0:
            raise RolloutError(f"rollout {rollout.id!r} was sampled at temperature 0, which gives no distribution")
    dealt = _deal(annotation, updates, seed)
    whole = Batch.of(tokens, annotation.selected)
    scored = whole.scored.numpy()
    inputs = {"rollout_logprobs": tokens.field("rollout_logprobs")[scored]}
    has_logprob = np.isfinite(inputs["rollout_logprobs"])
    rollout_of = np.repeat(np.arange(len(tokens.rollouts)), np.diff(whole.scored_offsets))

    selections = []
    totals = Totals(tuple(annotation.envs), len(dealt))
    for name, mask in annotation.masks.items():
        slots = np.flatnonzero(mask[scored])
        rollouts = rollout_of[slots]
        envs = annotation.env_of[rollouts]
        totals.tokens[name] = np.bincount(envs, minlength=len(totals.envs))
        totals.sampled[name] = np.bincount(envs[has_logprob[slots]], minlength=len(totals.envs))
        weights, coefficients = annotation.weights[name], _coefficients(annotation, name, dealt, rollouts)
        for (core, hooks), uses in annotation.variants(name, lambda term: [(term.loss, term.hooks)]):
            own = slice(None) if uses.all() else uses[rollouts]
            selections.append(Selection(name, core, hooks, slots[own], weights[own], coefficients[own]))
            for field in sorted(selections[-1].reads & {"rollout_logprobs", *SCORE_FIELDS}):
                if not (old_is_current and field == "old_logprobs"):
                    values = tokens.field(field, required=mask & tokens.per_rollout(uses))
                    if field not in inputs:
                        inputs[field] = values[scored]
    whole = attrs.evolve(whole, inputs=inputs, selections=tuple(selections), totals=totals)
    return [whole.take(members) for members in dealt]


def _deal(annotation: Annotation, updates: int, seed: int) -> list[Ints]:
    """The rollouts of each update. Groups are sorted before the shuffle, so that their order of arrival has no say."""
    trained = np.flatnonzero(annotation.trains)
    keys = [annotation.tokens.rollouts[index].group for index in trained.tolist()]
    groups = sorted(set(keys))
    random.Random(seed).shuffle(groups)
    update_of = {group: place % updates for place, group in enumerate(groups)}
    dealt = np.array([update_of[key] for key in keys])
    return [trained[dealt == update] for update in range(max(1, min(updates, len(groups))))]


def _coefficients(annotation: Annotation, name: str, dealt: list[Ints], rollouts: Ints) -> Floats:
    """For each token of a term's mask, whose rollouts are `rollouts`, what its loss is multiplied by."""
    tokens, mask = annotation.tokens, annotation.masks[name]
    terms = [env.term(name) for env in annotation.envs.values()]
    lambdas = np.array([term.lambda_weight if term else 0.0 for term in terms])
    coefficients: Floats = lambdas[annotation.env_of][rollouts]
    for members in dealt:
        in_update = np.zeros(len(tokens.rollouts), bool)
        in_update[members] = True
        if (own := in_update[rollouts]).any():
            lengths = np.diff(tokens.offsets)[members]
            reduce = next(term.reduce for term in terms if term)  # the same in every environment
            coefficients[own] *= reduce(
                mask[tokens.per_rollout(in_update)],
                np.repeat(np.arange(len(members)), lengths),
                np.repeat(np.unique(tokens.group_of[members], return_inverse=True)[1], lengths),
            )
    return coefficients
