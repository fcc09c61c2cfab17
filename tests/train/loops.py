"""Rollout loops whose rewards vary under a random model, or are scripted by the prompt."""

import random
import zlib


def _luck(episode):
    return zlib.crc32(episode.turns[-1].text.encode()) % 100 / 100


async def lucky(episode, padding=0):
    """Two turns with a tool's reply between them, and a reward that depends on what was sampled."""
    episode.add("user", f"Task {episode.rng.randrange(10**6)}." + " Take care." * padding)
    await episode.generate()
    episode.add("tool", f"Seen {len(episode.turns[-1].text)}.", tool_name="probe")
    await episode.generate()
    return _luck(episode)


async def scripted(episode):
    """Each row's `kind` says whether its group varies, is always solved, always fails or raises."""
    await episode.generate()
    episode.add("tool", "Noted.", tool_name="probe")
    if episode.row["kind"] == "raises":
        raise ConnectionError("the sandbox is down")
    return {"varies": _luck(episode), "solved": 1.0, "fails": 0.0}[episode.row["kind"]]


def coin(rollout):
    """A filter that draws on Python's global generator."""
    return [random.random() < 0.8 for _ in rollout.token_ids]
