"""The folder of a run: whose it is, and what a resumed run keeps of it."""

import contextlib
import fcntl
import itertools
import json
import logging
import math
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from lossdsl.errors import RunFolderError
from lossdsl.files import replacing
from lossdsl.spec import Spec, dumps
from lossdsl.train.checkpoints import by_step, tidy

_log = logging.getLogger("lossdsl")
_RESULTS = ("metrics.jsonl", "eval.jsonl", "rollouts", "checkpoints", "model", "plot.png")
_ELSEWHERE = "set run_dir to another folder"


def json_line(record: dict[str, Any]) -> str:
    """Strict JSON, with null for a number that is not finite."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
    return json.dumps(finite) + "\n"


def read_records(file: Path) -> list[dict[str, Any]]:
    """The whole lines of `metrics.jsonl` or `eval.jsonl`; a kill may have cut the last one short."""
    text = file.read_text(encoding="utf-8-sig") if file.exists() else ""
    try:
        return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]
    except ValueError as error:
        raise RunFolderError(f"{file} has a line that is not JSON ({error}); mend it or move the file away") from error


@attrs.frozen
class RunFolder:
    spec: Spec

    def __truediv__(self, name: str) -> Path:
        return self.spec.run_dir / name

    @property
    def checkpoints(self) -> dict[int, Path]:
        return by_step(self / "checkpoints")

    @property
    def run_id(self) -> str | None:
        return self._owner().get("id")

    def _identity(self) -> dict[str, Any]:
        return {"objective": self.spec.fingerprint, "model": self.spec.model.name, "seed": self.spec.seed}

    def _owner(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self / "run.json").read_text(encoding="utf-8-sig")))
        except (OSError, ValueError, TypeError):
            return {}

    def check(self, *, accept_changes: bool) -> None:
        """Refuses a folder that holds another run's results, or files of the user's that a run would replace."""
        results = [name for name in _RESULTS if (self / name).exists()]
        if not (owner := self._owner()):
            if found := results + ["spec.toml"] * (self / "spec.toml").exists():
                raise RunFolderError(f"{self / found[0]} is not from a lossdsl run and would be lost; {_ELSEWHERE}")
        elif results and not accept_changes:
            changes = [f"{k} {owner.get(k)}, not {v}" for k, v in self._identity().items() if owner.get(k) != v]
            if changes:
                raise RunFolderError(
                    f"{self.spec.run_dir} holds a run with {', and '.join(changes)}; {_ELSEWHERE}, "
                    "or pass --accept-changes to go on with that run under this spec"
                )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder against other runs, and rewinds its records to the checkpoint that will be resumed."""
        try:
            self.spec.run_dir.mkdir(parents=True, exist_ok=True)
            lock = (self / ".lock").open("a")
        except OSError as error:
            raise RunFolderError(f"run_dir: cannot write to {self.spec.run_dir}: {error.strerror}") from error
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError) as error:
                raise RunFolderError(f"another run is using {self.spec.run_dir}; stop it, or {_ELSEWHERE}") from error
            except OSError as error:
                _log.warning("Cannot lock %s (%s), so start no other run in it.", self.spec.run_dir, error.strerror)
            self._rewind()
            yield

    def _rewind(self) -> None:
        tidy(self / "checkpoints")
        step = max(self.checkpoints, default=None)
        run_id = self.run_id if step is not None and self.run_id else uuid.uuid4().hex[:16]
        if step is None:
            self._set_aside()
        for file in (self / "metrics.jsonl", self / "eval.jsonl"):
            if file.exists():
                kept = [record for record in read_records(file) if record["step"] <= (step or 0)]
                with replacing(file) as records:
                    records.writelines(map(json_line, kept))
        with replacing(self / "run.json") as owner:
            json.dump({"id": run_id, **self._identity()}, owner, indent=2)
        with replacing(self / "spec.toml") as resolved:
            resolved.write(dumps(self.spec))

    def _set_aside(self) -> None:
        """A run with no checkpoint starts again, and loses nothing of its earlier attempt."""
        if results := [path for name in _RESULTS if (path := self / name).exists()]:
            attempt = next(path for n in itertools.count(1) if not (path := self / f"attempts/{n}").exists())
            attempt.mkdir(parents=True)
            for path in filter(Path.exists, [*results, self / "spec.toml"]):
                path.rename(attempt / path.name)
            _log.warning("There is no checkpoint to resume, so the run starts again. What it had is in %s.", attempt)
