"""Signals and deaths, in real processes. After each, the same spec must end where an unbroken run does."""

import os
import signal

import pytest

from lossdsl.cli import main
from lossdsl.train import fit
from tests.train.processes import training
from tests.train.runs import (
    LOOPS,
    assert_same_tensors,
    final_weights,
    make_rollouts,
    records,
    replay_spec,
    sampled_spec,
    saved_rollouts,
)


def four_steps(folder, model):
    env = {"import_path": f"{LOOPS}:faulty", "reward": {"type": "regex", "pattern": "e"}, "workers": 1}
    # Adam's usual epsilon would blow the rounding between one rank and two up to a whole step.
    optim = {"warmup_steps": 1, "schedule": "cosine", "eps": 1e-3}
    return sampled_spec(folder, model, env, steps=4, optim=optim, checkpoint={"keep": 1})


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, chat_model):
    folder = tmp_path_factory.mktemp("unbroken")
    fit(four_steps(folder, chat_model))
    return folder


@pytest.fixture
def spec(tmp_path, chat_model):
    return four_steps(tmp_path, chat_model)


def checkpoints(folder):
    return sorted(path.name for path in (folder / "run/checkpoints").iterdir())


def assert_resumes(spec, unbroken, tolerance=0):
    fit(spec)
    assert checkpoints(spec.parent) == ["step-000004"] and not (spec.parent / "run/attempts").exists()
    for found, expected in zip(records(spec.parent), records(unbroken), strict=True):
        assert all(found[key] == expected[key] for key in ("step", "lr", "reward"))
        batches = [saved_rollouts(folder, found["step"]) for folder in (spec.parent, unbroken)]
        assert [(r.id, r.token_ids) for r in batches[0]] == [(r.id, r.token_ids) for r in batches[1]]
    assert_same_tensors(final_weights(spec.parent), final_weights(unbroken), tolerance)


def ctrl_c(run):
    os.killpg(run.process.pid, signal.SIGINT)


@pytest.mark.parametrize(
    ("devices", "every", "fault", "status", "message"),
    [
        pytest.param(1, 2, lambda run: run.process.kill(), -9, "", id="kill"),
        pytest.param(1, 9, ctrl_c, 130, "stopped by SIGINT", id="ctrl-c"),
        pytest.param(1, 9, lambda run: run.process.terminate(), 1, "error: stopped by SIGTERM", id="sigterm"),
        pytest.param(2, 9, ctrl_c, 130, "stopped by SIGINT", id="ctrl-c on two ranks"),
        pytest.param(2, 9, lambda run: run.process.terminate(), 1, "error: stopped by SIGTERM", id="sigterm on two"),
        pytest.param(2, 2, lambda run: run.rank(1).kill(), 1, "error: rank 1 was killed by signal 9", id="rank 1 dies"),
        pytest.param(2, 2, lambda run: run.rank(0).kill(), -9, "", id="rank 0 dies"),
    ],
)
def test_a_fault_after_two_steps_loses_nothing(
    tmp_path, spec, unbroken, capsys, devices, every, fault, status, message
):
    waiting = tmp_path / "waiting"
    with training(spec, f"trainer.devices={devices}", f"checkpoint.every={every}", TEST_WAIT_AND_TOUCH=waiting) as run:
        run.wait_for(waiting.exists)
        assert len(run.family()) == devices + 2  # the reward's worker is two processes

        assert main(["train", str(spec)]) == 2
        assert "another run is using" in capsys.readouterr().err

        fault(run)
        assert run.finish(120) == status, run.output
    assert not message or run.output.count(message) == 1, run.output
    assert checkpoints(tmp_path) == ["step-000002"]
    assert_resumes(spec, unbroken, tolerance=1e-5 * (devices - 1))


def test_a_kill_in_the_middle_of_a_checkpoint_leaves_the_one_before(tmp_path, spec, unbroken):
    with training(spec, "checkpoint.every=1", TEST_KILL_ON_OPENING=".step-000002.partial/state.pt") as run:
        assert run.finish() == -9
    assert checkpoints(tmp_path) == [".step-000002.partial", "step-000001"]
    assert_resumes(spec, unbroken)


def test_ctrl_c_while_the_ranks_start_stops_them_all(tmp_path, model):
    with training(replay_spec(tmp_path, model, make_rollouts()), "trainer.devices=2") as run:
        run.wait_for(lambda: "Training objective" in run.output and len(run.family()) == 2)
        ctrl_c(run)
        assert run.finish(120) == 130, run.output
