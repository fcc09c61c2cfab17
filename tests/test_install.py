"""The package as users get it: built, and installed outside the checkout."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.models import save_tiny_chat_model

ROOT = Path(__file__).parents[1]
SPEC = """
extends = "echo"
steps = 2
model.name = "model"
batch = { groups = 2, group_size = 2 }
envs = [{ id = "game", type = "guess", max_response_tokens = 2 }]
"""


def run(*command, cwd):
    subprocess.run(command, cwd=cwd, check=True, timeout=1500)


def build_wheel(folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_file_and_only_under_its_own_name(tmp_path):
    names = {name for name in zipfile.ZipFile(build_wheel(tmp_path)).namelist() if ".dist-info/" not in name}
    expected = set()
    for top, prefix in {"lossdsl": "", "cores": "lossdsl/", "filters": "lossdsl/", "train": "lossdsl/"}.items():
        files = [path for path in (ROOT / top).rglob("*") if path.is_file() and path.suffix != ".pyc"]
        expected |= {prefix + str(path.relative_to(ROOT)) for path in files}
    assert names == expected and "lossdsl/py.typed" in names


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_trains(tmp_path, source):
    package = build_wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run(tmp_path / "venv/bin/pip", "install", "--quiet", "-c", ROOT / "constraints.txt", package, cwd=tmp_path)
    save_tiny_chat_model(tmp_path / "model")
    (tmp_path / "run.toml").write_text(SPEC)
    (tmp_path / "train.py").write_text("raise SystemExit('a file of the user was imported')")
    command = tmp_path / "venv/bin/lossdsl"
    run(command, "train", "run.toml", cwd=tmp_path)
    run(command, "explain", "run.toml", "runs/run/rollouts/step-000002.jsonl", "--html", "page.html", cwd=tmp_path)
    lines = [json.loads(line) for line in (tmp_path / "runs/run/metrics.jsonl").read_text().splitlines()]
    assert [line["grad_norm"] > 0 for line in lines] == [True, True]
    assert (tmp_path / "runs/run/model/model.safetensors").exists() and (tmp_path / "page.html").exists()
