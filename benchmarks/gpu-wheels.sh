#!/usr/bin/env bash
# Fills dist/gpu-wheels with all that `make gpu` needs but torch and Triton, for a machine with no network.
# Arguments go to `pip download`, such as: --python-version 3.12 --only-binary :all:
set -euo pipefail
cd "$(dirname "$0")/.."
pip=(.venv-bench/bin/python -m pip --disable-pip-version-check)
download=("${pip[@]}" download --quiet --dest dist/gpu-wheels -c constraints.txt "$@")
"${pip[@]}" freeze --exclude-editable | grep -vE '^(torch==|triton==|nvidia-|cuda-)' >.venv-bench/frozen.txt
"${download[@]}" --no-deps -r .venv-bench/frozen.txt peft
"${download[@]}" pytest pytest-xdist
