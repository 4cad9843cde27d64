"""The run directory: its files and its lock.

config.json, model.safetensors, *tokenizer.model   the best model so far
run.json                                           the request, the resolved settings and the run's state
parity.json, metrics.jsonl, report.html, dev.json  the parity result, the evaluations, their report and the dev set
resume/                                            token ids, the initial model and the checkpoint, until the run ends
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from reference.errors import InputError, require
from reference.runtime.atomic import write_bytes, write_json
from reference.runtime.model_folder import CONFIG_FILE, TOKENIZER_HASH_KEYS, WEIGHTS_FILE
from torch_impl.reports.report import render_report

RUN_FORMAT_VERSION = 1


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_path = path / "run.json"
        self.parity_path = path / "parity.json"
        self.metrics_path = path / "metrics.jsonl"
        self.report_path = path / "report.html"
        self.dev_path = path / "dev.json"
        self.lock_path = path / ".twinformer.lock"
        self.resume_path = path / "resume"
        self.checkpoint_path = self.resume_path / "checkpoint.safetensors"

    @contextmanager
    def open_exclusively(self) -> Iterator[None]:
        """Create and lock the directory. On exit, delete the run's files unless trained weights have been saved."""
        is_new = not self.path.exists()
        if not is_new:
            self._validate_existing_path()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = self._acquire_lock()
        try:
            if not self.has_trained_weights():
                self._delete_run_files()
                self.write_record({})
            yield
        finally:
            if not self.has_trained_weights() and not self.metrics_path.exists():
                self._delete_run_files()
                self.record_path.unlink(missing_ok=True)
            self._release_lock(lock)
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()

    def read_record(self) -> dict[str, Any]:
        """Return the contents of run.json, or an empty dict if it is missing or another program wrote it."""
        try:
            record = json.loads(self.record_path.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        if not isinstance(record, dict) or record.get("program") != "twinformer":
            return {}
        require(
            record["format"] == RUN_FORMAT_VERSION,
            f"{self.record_path} has format {record['format']!r}, not {RUN_FORMAT_VERSION}: upgrade twinformer",
        )
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self.record_path, {"program": "twinformer", "format": RUN_FORMAT_VERSION} | record)

    def set_state(self, state: str) -> None:
        self.write_record(self.read_record() | {"state": state})

    def has_trained_weights(self) -> bool:
        return self.checkpoint_path.exists() or self.read_record().get("state") in ("training", "finished")

    def write_metrics(self, history: list[dict[str, Any]]) -> None:
        lines = [json.dumps(metrics) + "\n" for metrics in history]
        write_bytes(self.metrics_path, "".join(lines).encode())

    def write_report(self) -> None:
        history = [json.loads(line) for line in self.metrics_path.read_bytes().splitlines()]
        parity_result = json.loads(self.parity_path.read_bytes())
        page = render_report(self.path.resolve().name, self.read_record(), parity_result, history)
        write_bytes(self.report_path, page)

    def finish_run(self) -> None:
        """Mark the run as finished, delete the files that only resuming needs, and update the report."""
        self.set_state("finished")
        shutil.rmtree(self.resume_path)
        self.write_report()

    def _validate_existing_path(self) -> None:
        """Raise `InputError` unless the path is an empty directory or a run directory."""
        require(self.path.is_dir(), f"--out {self.path} is a file: choose a new or empty directory")
        # A process that is killed before it writes run.json leaves only these files.
        startup_files = {self.lock_path.name, f".{self.record_path.name}.partial"}
        file_names = {path.name for path in self.path.iterdir()}
        require(
            bool(self.read_record()) or file_names <= startup_files,
            f"--out {self.path} holds other files and is not a run directory: choose a new or empty directory",
        )

    def _acquire_lock(self) -> FileLock:
        lock = FileLock(self.lock_path)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            # On a file system without `flock`, the lock is the file's existence, so it outlives a killed process.
            raise InputError(
                f"another process is training in {self.path}: wait for it to exit, or choose another --out. "
                f"If that process no longer exists, delete the stale lock file {self.lock_path}"
            ) from None
        return lock

    def _release_lock(self, lock: FileLock) -> None:
        """Delete the lock file while holding it, so that no process can lock a file that is about to be deleted."""
        try:
            self.lock_path.unlink(missing_ok=True)
        except PermissionError:  # Windows cannot delete an open file
            lock.release()
            with suppress(PermissionError):  # another process has acquired the lock since the release
                self.lock_path.unlink(missing_ok=True)
        else:
            lock.release()

    def _delete_run_files(self) -> None:
        shutil.rmtree(self.resume_path, ignore_errors=True)
        model_paths = [self.path / name for name in (CONFIG_FILE, WEIGHTS_FILE, *TOKENIZER_HASH_KEYS)]
        for path in (*model_paths, self.parity_path, self.dev_path, self.metrics_path):
            path.unlink(missing_ok=True)
