"""lossdsl's side of a training step: `lossdsl train` on a replay environment, with its default records."""

from typing import Any

import lightning
import tomli_w

import lossdsl
from benchmarks.sides import LEARNING_RATE, MAX_GRAD_NORM, Clock, Job
from benchmarks.workloads import primary
from lossdsl.train import fit


def train(job: Job, clock: Clock) -> None:
    class Timer(lightning.Callback):
        def on_train_start(self, _: Any, module: Any) -> None:
            clock.save_first_gradient(module.policy.model)

        def on_train_batch_end(self, *_: Any) -> None:
            clock.step_done()

    lossdsl.write_rollouts(job.folder / "rollouts.jsonl", [rollout for group in job.groups for rollout in group])
    settings = {
        "run_dir": str(job.folder / "run"),
        "steps": len(job.groups),
        "envs": [{"id": "bench", "type": "replay", "path": "rollouts.jsonl"}],
        "model": {"name": str(job.model)},
        "batch": {"groups": 1, "group_size": len(job.groups[0])},
        "trainer": {
            "accelerator": job.scale.device,
            "max_tokens": job.max_tokens,
            "activation_checkpointing": job.scale.activation_checkpointing,
        },
        "optim": {"lr": LEARNING_RATE, "max_grad_norm": MAX_GRAD_NORM},
    }
    (job.folder / "run.toml").write_text(tomli_w.dumps(settings) + primary())
    fit(job.folder / "run.toml", callbacks=[Timer()])
