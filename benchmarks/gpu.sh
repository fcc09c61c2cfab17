#!/usr/bin/env bash
# Every GPU test and benchmark, on the torch that $PYTHON already has. What else is missing goes into .venv-gpu:
# from the folder that `make gpu-wheels` fills if that is there, and otherwise from the network.
set -euo pipefail
cd "$(dirname "$0")/.."
machine=${PYTHON:-python3} python=.venv-gpu/bin/python wheels=dist/gpu-wheels
"$machine" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make gpu: the torch of PYTHON sees no GPU")'

"$machine" -m venv --without-pip .venv-gpu
site=$("$python" -c 'import site; print(site.getsitepackages()[0])')
"$machine" -c 'import os, sys; print(*map(os.path.abspath, sys.path), sep="\n")' >"$site/machine.pth"
install=("$machine" -m pip --python "$python" install --quiet --disable-pip-version-check --retries 0)
if [ -d "$wheels" ]; then
  install+=(--no-index --find-links "$wheels")
fi
"$python" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
  >.venv-gpu/requirements.txt
# A failure here shows later, as a test that fails or a peer that did not run.
"${install[@]}" -r .venv-gpu/requirements.txt peft pytest pytest-xdist || true
"${install[@]}" -r benchmarks/requirements.txt || true
"${install[@]}" --no-deps -r benchmarks/peers.txt || true

status=0
mapfile -t tests < <(grep -rl --include='*.py' 'pytest.mark.gpu' tests)
HF_HUB_DISABLE_TELEMETRY=1 "$python" -m pytest -m gpu -n 3 --dist loadfile "${tests[@]}" || status=1
BENCH_DEVICE=cuda BENCH_ONLY=${BENCH_ONLY:-head,step} "$python" -m benchmarks || status=1
echo "make gpu took $SECONDS s."
exit $status
