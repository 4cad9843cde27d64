"""A training run from end to end: prepare or resume it, check parity, and run the training loop."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from reference.errors import InputError, ParityError
from reference.recipe import Recipe
from reference.runtime.atomic import write_json
from reference.runtime.model_folder import Model, load_model
from reference.runtime.paths import expand_user_path
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.devices.installation import get_installation_advice
from torch_impl.devices.selection import select_device
from torch_impl.parity.check import format_summary
from torch_impl.runs.auto_tuning import count_parameters
from torch_impl.runs.callback import RunCallback
from torch_impl.runs.optimizations import select_verified_optimizations
from torch_impl.runs.preparation import prepare_new_run, validate_resume
from torch_impl.runs.request import Request
from torch_impl.runs.run_directory import RunDirectory
from torch_impl.runs.settings import resolve_machine_config, validate_request
from torch_impl.training.checkpoint import Progress, load_checkpoint
from torch_impl.training.distributed import ProcessGroup, join_process_group
from torch_impl.training.loop import fit
from torch_impl.training.packing import BatchSampler, build_batch_sampler, get_micro_batch_shape
from torch_impl.training.presets import Preset
from torch_impl.training.step import TrainStep

StrPath = str | Path


def train(
    corpora: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    dev: StrPath | None = None,
    preset: str | None = None,
    config: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    limit: int | None = None,
    device: str | None = None,
    init_from: StrPath | None = None,
    tokenizer: StrPath | None = None,
    source_tokenizer: StrPath | None = None,
    target_tokenizer: StrPath | None = None,
    langs: tuple[str, str] | None = None,
    columns: tuple[str, str] | None = ReadOptions.columns,
    encoding: str = ReadOptions.encoding,
    trust_corpus: bool = ReadOptions.trust_corpus,
    **keyword_settings: Any,
) -> Path:
    """Train a model in the run directory `out`, or resume the run in it, and return its path.

    The arguments are the options of `twinformer train`. Any setting may be a keyword: `epochs=3`, `dropout=0.2`.
    """
    request = Request(
        corpora=[corpora] if isinstance(corpora, str | os.PathLike) else corpora,
        out=out,
        dev=dev,
        preset=preset,
        config=config,
        settings={**(settings or {}), **keyword_settings},
        limit=limit,
        device=device,
        init_from=init_from,
        tokenizer=tokenizer,
        source_tokenizer=source_tokenizer,
        target_tokenizer=target_tokenizer,
        langs=langs,
        columns=columns,
        encoding=encoding,
        trust_corpus=trust_corpus,
    )
    with join_process_group() as process_group, process_group.share_errors():
        return run_training(request, process_group)


def run_training(request: Request, process_group: ProcessGroup) -> Path:
    """Execute `request` and return its run directory."""
    validate_request(request)
    device = select_device(request.device)
    if request.device is None and process_group.rank == 0 and (advice := get_installation_advice()):
        print(f"training on the CPU, because {advice}", file=sys.stderr)
    with torch.enable_grad(), process_group.use_device(device):
        return TrainingRun(request, device, process_group).execute()


class TrainingRun:
    """One rank's execution of a request. Only rank 0 writes to the run directory and prints messages."""

    def __init__(self, request: Request, device: torch.device, process_group: ProcessGroup) -> None:
        self.request = request
        self.device = device
        self.process_group = process_group
        self.is_main_rank = process_group.rank == 0
        self.directory = RunDirectory(expand_user_path(request.out))

    def execute(self) -> Path:
        lock = self.directory.open_exclusively() if self.is_main_rank else nullcontext()
        with lock, self._report_out_of_memory(self.request.overrides.get("accumulation", 1)):
            tokens_per_minute = self._prepare_directory() if self.is_main_rank else 0.0
            [tokens_per_minute] = self.process_group.all_reduce_max(tokens_per_minute)  # the other ranks wait here
            with TokenPairs.open_memmap(self.directory.resume_path) as data:
                progress = self._train_model(data, tokens_per_minute)
            self.process_group.barrier()  # every rank has closed the files that rank 0 deletes next
            if self.is_main_rank:
                self.directory.finish_run()
                self._log_result(progress)
        return self.directory.path

    def _prepare_directory(self) -> float:
        """Start a new run, or validate the one to resume. Return the tokens per minute, or 0 if not measured."""
        indexed_device = torch.empty(0, device=self.device).device  # a new thread's current GPU is always GPU 0
        with ThreadPoolExecutor(1) as executor:
            executor.submit(_load_blas_library, indexed_device)
            if self.directory.has_trained_weights():
                validate_resume(self.request, self.directory)
                return 0.0
            return prepare_new_run(self.request, self.directory, self.device, self.process_group.size)

    def _train_model(self, data: TokenPairs, tokens_per_minute: float) -> Progress:
        record = self.directory.read_record()
        model = load_model(self.directory.path if self.directory.has_trained_weights() else self.directory.resume_path)
        settings = resolve_machine_config(
            self.request,
            Preset(model.config, Recipe.from_stored(record["recipe"])),
            data,
            device=self.device,
            process_group=self.process_group,
            tokens_per_minute=tokens_per_minute,
        )
        sampler = build_batch_sampler(settings.recipe, data)
        origin = "fine-tuning" if self.request.init_from else f"preset {record['preset']}"
        self._log_message(
            f"{origin}: {count_parameters(model.config) / 1e6:.1f}M parameters, "
            f"vocab_size {model.config.vocab_size:,}, steps per epoch: {sampler.steps_per_epoch:,}, on {self.device}"
        )

        with self._report_out_of_memory(settings.recipe.accumulation):
            step = self._build_verified_step(model, settings, sampler)
            callback = RunCallback(self.directory, model)
            progress = self._load_progress(step, callback)
            try:
                fit(step, sampler, progress, callback=callback, process_group=self.process_group)
            except KeyboardInterrupt:
                self._log_interruption()
                raise
        return progress

    def _build_verified_step(self, model: Model, settings: Preset, sampler: BatchSampler) -> TrainStep:
        """Return a step with the optimizations that pass the parity check, or raise `ParityError`."""
        shape = get_micro_batch_shape(sampler.shape, settings.recipe.accumulation * self.process_group.size)
        if settings.recipe.compile == "always":
            self._log_message("checking parity and compiling, which can take a minute")
        else:
            self._log_message("checking parity")
        recipe, kernels, parity_result = select_verified_optimizations(
            settings, self.device, shape, process_group=self.process_group, log_message=self._log_message
        )
        if not parity_result["passed"]:
            raise ParityError(f"the parity check failed, so nothing was trained\n{format_summary(parity_result)}")
        self.process_group.barrier()  # raises if the check failed on another rank
        self._log_message(format_summary(parity_result))
        if self.device.type == "cuda":
            self._log_message(f"kernels: {', '.join(kernels) or 'none'}")
        if self.is_main_rank:
            write_json(self.directory.parity_path, parity_result)
        return TrainStep(model.config, recipe, model.weights, self.device, default_shape=shape, kernels=kernels)

    def _load_progress(self, step: TrainStep, callback: RunCallback) -> Progress:
        """Load the checkpoint into `step` if there is one. Otherwise, evaluate a pretrained model as the baseline."""
        if self.directory.checkpoint_path.exists():
            progress = load_checkpoint(self.directory.checkpoint_path, step)
            self._log_message(f"resuming after step {progress.step:,}")
            return progress
        progress = Progress()
        if self.request.init_from and callback.dev_pairs and self.is_main_rank:
            callback.evaluate(step, progress, {"step": 0, "epoch": 0.0, "seconds": 0.0})
        return progress

    def _log_result(self, progress: Progress) -> None:
        self._log_message(f"finished after step {progress.step:,}: the model is in {self.directory.path}")
        best_step = max(metrics["step"] for metrics in progress.history if metrics["is_best"])
        if best_step != progress.step:
            weights = f"the weights of step {best_step:,}" if best_step else "the initial weights"
            self._log_message(f"it has {weights}, because no later evaluation improved the dev scores")

    def _log_interruption(self) -> None:
        if self.directory.has_trained_weights():
            self._log_message("stopped and saved: repeat the command to resume")
        else:
            self._log_message("stopped")

    def _log_message(self, message: str) -> None:
        if self.is_main_rank:
            print(message, file=sys.stderr)

    @contextmanager
    def _report_out_of_memory(self, accumulation: int) -> Iterator[None]:
        """Convert an out-of-memory error to an `InputError` that suggests doubling `accumulation`."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                remedy = f"--set accumulation={2 * accumulation} trains on the same batches in about half the memory"
                raise InputError(f"{self.device} ran out of memory. {remedy}") from error
            raise


def _load_blas_library(device: torch.device) -> None:
    """Run one matmul, so that the BLAS library loads while the corpus is being tokenized."""
    torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)
