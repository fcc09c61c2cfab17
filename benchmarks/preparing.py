"""All that happens on the host before the model runs, at 4 and at 40 million tokens."""

import functools
from collections.abc import Iterator

import attrs
import numpy as np

import lossdsl
from benchmarks.measuring import seconds_of, watch_memory
from benchmarks.results import Row, Timing
from benchmarks.workloads import AGENT, CPU, Setting, primary, save_model
from lossdsl import Rollout
from lossdsl.spec.settings import ModelSettings, TrainerSettings
from lossdsl.train.model import Policy, load_policy
from lossdsl.train.model.body import Packing

_PEAK_BYTES = 3 * 2**30


def prepare_and_pack(policy: Policy, objective: lossdsl.Objective, rollouts: list[Rollout], max_tokens: int) -> None:
    """`prepare`, the plan, and each micro-batch's forest and attention plan."""
    for batch in policy.plan(objective.prepare(rollouts), 1, max_tokens)[0]:
        Packing.of(policy._feed(batch), policy.device, flash=policy.device.type == "cuda", trimmed=True).build_mask()


def run(setting: Setting) -> Iterator[Row]:
    objective, model = setting.objective(primary()), save_model(setting.folder / "model", CPU.model)
    policy = load_policy(ModelSettings(name=str(model)), TrainerSettings())
    groups = AGENT.draw(setting.seed, 26, 1, CPU.model_head[1])
    small = [rollout for group in groups for rollout in group]
    # Ten copies share their lists, but not their first token, so that no copy is a prefix of another.
    large = []
    for copy in range(10):
        for group in groups:
            prompt = attrs.evolve(group[0].spans[0], token_ids=[copy, *group[0].spans[0].token_ids[1:]])
            large += [attrs.evolve(r, group_id=f"{r.group_id}-{copy}", spans=[prompt, *r.spans[1:]]) for r in group]

    work = functools.partial(prepare_and_pack, policy, objective, max_tokens=16_384)
    cold_small, warm_small, cold_large = Timing(), Timing(), Timing()
    for _ in range(5):
        # Watching memory hands the free heap back. Arrays of the large batch are too big to be kept there anyway.
        for timing, rollouts in ((cold_large, large), (cold_small, small)):
            # A virtual machine may give idle memory back to its host, and then pay ten times as much to touch it.
            # Without this only the large batch would, since the small one gets the pages that the large one freed.
            np.ones(_PEAK_BYTES, np.uint8)
            peak = watch_memory("cpu")
            timing.seconds.append(seconds_of(functools.partial(work, rollouts)))
            timing.peak_bytes = peak()
        warm_small.seconds.append(seconds_of(functools.partial(work, small)))

    millions = sum(rollout.num_tokens for rollout in small) / 1e6
    for heap, timing, target in (("new", cold_small, 1.25), ("reused", warm_small, None)):
        name, baseline = (
            f"Prepare and pack, per token at {10 * millions:.0f}M",
            f"{millions:.1f}M tokens, {heap} memory",
        )
        ratios = [ratio / 10 for ratio in cold_large.over(timing)]
        yield Row(name, baseline, ratios, target, True, str(cold_large), str(timing))
