from pathlib import Path

import lossdsl
from lossdsl import Rollout, Span

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- \x1b[2J\x9b1m\x07\r [bold]x[/] \u202e \ud800 é'

SPEC = """\
[[losses]]
type = "rl"

[[losses]]
type = "echo"
alpha = 0.05

[advantage]
penalties = { invalid_tool_call = -5.0 }

[[envs]]
id = "math"
enabled_losses = ["rl"]

[[envs]]
id = "shell"
loss_overrides.echo = { alpha = 0.25, tool_names = ["bash"] }
"""


def episode(name, reward, env="shell", flags=(), text="ls", tool="bash", **fields):
    spans = [
        Span("user", [1, 2], text="list the files"),
        Span("template", [3]),
        Span("assistant", [4, 5 + len(name)], sampled=True, logprobs=[-4.0, -4.5], flags=list(flags), text=text),
        Span("tool", [6, 7, 8], tool_name=tool, text="a.py"),
        Span("assistant", [10 + int(reward or 0)], sampled=True, logprobs=[-3.5], text="done"),
    ]
    return Rollout(name, name[0], env, reward, spans=spans, **fields)


def write_samples(*rollouts):
    """Writes run.toml and rollouts.jsonl, and returns their names."""
    Path("run.toml").write_text(SPEC)
    usual = [
        episode("a_g0", 1),
        episode("a_g1", 0, flags=["invalid_tool_call"]),
        episode("a_g2", None, error="timed out"),
        episode("b_g0", 1),
        episode("c_g0", 1, env="math"),
    ]
    lossdsl.write_rollouts("rollouts.jsonl", rollouts or usual)
    return "run.toml", "rollouts.jsonl"
