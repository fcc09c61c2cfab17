#!/usr/bin/env bash
# Fills dist/gpu-wheels with what `make gpu` needs on a machine that has torch and Triton, and no network.
#   GPU_PYTHON    that machine's Python version, such as 3.12 (default: that of $PYTHON)
#   GPU_PACKAGES  a file of what it already has: the output of `pip freeze`, or a name on each line
# A package listed with no version is taken to be new enough. Arguments, such as --platform, go to `pip download`.
set -euo pipefail
installed=$(realpath -e "${GPU_PACKAGES:-/dev/null}")
cd "$(dirname "$0")/.."
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
"${PYTHON:-python3}" -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check packaging

# pip cannot be told what another machine has, so this follows the dependencies, and stops at those packages.
"$tools/bin/python" - "$tools/wheels" "$installed" "${GPU_PYTHON:-}" "$@" <<'END'
import platform, re, shutil, subprocess, sys, tomllib
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name as canonical

_, folder, installed, python, *options = sys.argv
python = python or platform.python_version()
target = {"python_full_version": python, "python_version": ".".join(python.split(".")[:2])}
download = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps", *options]
download += ["--only-binary=:all:", "--python-version", python, "--dest", folder]
download += ["-c", "constraints.txt", "-c", "benchmarks/constraints.txt"]


def lines(file):
    return re.findall(r"^ *(\w.*?)\s*$", Path(file).read_text("utf-8-sig"), re.MULTILINE)


def missing(requirements, extras=()):
    return {
        Requirement(str(one).partition(";")[0])
        for one in map(Requirement, requirements)
        if not one.marker or any(one.marker.evaluate(target | {"extra": extra}) for extra in ("", *extras))
        if not any(not version or one.specifier.contains(version, True) for version in held.get(canonical(one.name), []))
    }


held = {canonical(one.name): [pin.version for pin in one.specifier] or [""] for one in map(Requirement, lines(installed))}
held |= {"torch": [""], "triton": [""]}
own = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
peers, wanted = missing(lines("benchmarks/peers.txt")), set()
found = missing([*own, *lines("benchmarks/requirements.txt"), "peft", "pytest", "pytest-xdist"])
while True:
    wanted |= found
    shutil.rmtree(folder, ignore_errors=True)
    if not wanted | peers:
        sys.exit("make gpu-wheels: nothing is missing on that machine")
    if subprocess.run([*download, *map(str, wanted | peers)]).returncode:
        sys.exit(1)
    needs = {canonical(wheel.name): wheel.requires or [] for wheel in distributions(path=map(str, Path(folder).iterdir()))}
    found = set().union(*(missing(needs[canonical(one.name)], one.extras) for one in wanted))
    if found <= wanted:
        break
END
mkdir -p dist
rm -rf dist/gpu-wheels
mv "$tools/wheels" dist/gpu-wheels
ls dist/gpu-wheels
du -sh dist/gpu-wheels
