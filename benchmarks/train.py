"""Training throughput in non-padding target tokens per second, against stock PyTorch."""

import sys
from collections import Counter
from functools import partial
from itertools import chain, count, cycle, islice

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.stock import StockTrainer, make_sorted_batches
from benchmarks.timing import TWINFORMER, Workload, compare_with_fastest_baseline, measure_throughputs
from reference.config import PAD
from torch_impl.corpus.clean import clean_entries
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.prepare import TOKENIZER_SAMPLE_SIZE
from torch_impl.corpus.read import read_entries
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.corpus.vocabulary import train_tokenizer
from torch_impl.devices.host import TRAINING_HEAP_BYTES, configure_allocator
from torch_impl.devices.selection import select_device
from torch_impl.model.attention import SDPA_BACKENDS
from torch_impl.runs.auto_tuning import get_max_batch_tokens
from torch_impl.runs.hardware import adapt_to_device
from torch_impl.runs.optimizations import select_kernels
from torch_impl.training.distributed import ProcessGroup
from torch_impl.training.initialization import initialize_weights
from torch_impl.training.loop import train_step, warm_up_step
from torch_impl.training.packing import build_batch_sampler
from torch_impl.training.presets import Preset, get_preset
from torch_impl.training.step import TrainStep

# Only options that stock layers and optimizers can express, so that both systems train the same model.
SMALL_SETTINGS = get_preset("small").with_overrides(
    {"norm": "layer", "positions": "sinusoidal", "optimizer": "adamw", "learning_rate": 1e-4}
)
BENCHMARK_SETTINGS = SMALL_SETTINGS.with_overrides(
    {"vocab_size": 16_000, "width": 512, "heads": 8, "ffn_width": 2048, "encoder_layers": 3, "decoder_layers": 3}
)
MAX_BASELINE_BATCHES = 20  # the baseline cycles through these, because cuDNN is slow to plan each new shape


def benchmark_training(
    corpus: str, *, shape: str | None, step_count: int | None, no_compile: bool, device: str | None
) -> dict[str, object]:
    torch_device = select_device(device)
    is_gpu = torch_device.type == "cuda"
    step_count = step_count or (60 if is_gpu else 12)
    shape = shape or ("benchmark" if is_gpu else "small")
    settings = BENCHMARK_SETTINGS if shape == "benchmark" else SMALL_SETTINGS
    data = _tokenize_corpus(corpus, settings.model.vocab_size)
    settings = settings.with_overrides(
        {"batch_tokens": get_max_batch_tokens(data, torch_device), "compile": "never" if no_compile else "always"}
    )
    settings = settings._replace(recipe=adapt_to_device(settings, torch_device))
    configure_allocator(TRAINING_HEAP_BYTES)  # it is process-wide, so the baseline benefits too

    run_twinformer = _build_twinformer_workload(settings, data, torch_device, step_count=step_count)
    tokens_per_step = run_twinformer() / step_count
    details = {"tokens_a_step": tokens_per_step}
    if is_gpu:  # before the baselines allocate anything
        details["our_peak_gigabytes"] = torch.cuda.max_memory_reserved(torch_device) / 1e9

    batch_count = min(step_count, MAX_BASELINE_BATCHES)
    batches = make_sorted_batches(data, batch_tokens=tokens_per_step, batch_count=batch_count, device=torch_device)
    baselines = _build_baseline_workloads(settings, list(islice(cycle(batches), step_count)), torch_device)
    throughputs = measure_throughputs({TWINFORMER: run_twinformer} | baselines, torch_device)
    return compare_with_fastest_baseline(throughputs, "target tokens/s", torch_device) | details


def _tokenize_corpus(corpus: str, vocab_size: int) -> TokenPairs:
    pairs = list(clean_entries(read_entries([corpus], ReadOptions()), ReadOptions.langs, Counter()))
    sentences = list(chain.from_iterable(pairs[:TOKENIZER_SAMPLE_SIZE]))
    return TokenPairs.encode(pairs, train_tokenizer(sentences, vocab_size))


def _build_twinformer_workload(
    settings: Preset, data: TokenPairs, device: torch.device, *, step_count: int
) -> Workload:
    """Return a workload that runs `step_count` steps of the training loop, including batch assembly."""
    config, recipe = settings
    batches = build_batch_sampler(recipe, data)
    kernels = select_kernels(config, recipe, device, batches.shape, partial(print, file=sys.stderr))
    step = TrainStep(config, recipe, initialize_weights(config, recipe), device, batches.shape, kernels)
    step_indices = count()
    warm_up_step(step, [batches], ProcessGroup())

    def run_steps() -> float:
        step.loss_and_tokens.zero_()
        for index in islice(step_indices, step_count):
            train_step(step, batches, batches.get_plan(index), index + 1, 0.0, ProcessGroup())
        return step.loss_and_tokens[1].item()

    return run_steps


def _build_baseline_workloads(
    settings: Preset, batches: list[list[torch.Tensor]], device: torch.device
) -> dict[str, Workload]:
    """Return the warmed-up variants of the baseline: eager with two choices of attention backend, and compiled."""
    token_count = float(sum((labels_BT != PAD).sum() for _, _, labels_BT in batches))

    def build_workload(backends: list[SDPBackend], *, is_compiled: bool) -> Workload:
        trainer = StockTrainer(settings.model, settings.recipe, device, is_compiled=is_compiled)

        def run_steps() -> float:
            with sdpa_kernel(backends, set_priority=True):
                trainer.train_on_batches(batches)
            return token_count

        run_steps()
        return run_steps

    other_backend = SDPBackend.CUDNN_ATTENTION if device.type == "cuda" else SDPBackend.MATH
    workloads = {
        "stock": build_workload(SDPA_BACKENDS, is_compiled=False),
        f"stock, {other_backend.name.lower()}": build_workload([other_backend, SDPBackend.MATH], is_compiled=False),
    }
    if settings.recipe.compile == "always":
        try:
            workloads["stock, compiled"] = build_workload(SDPA_BACKENDS, is_compiled=True)
        except torch._dynamo.exc.TorchDynamoException as error:
            print(f"skipping the compiled baseline: torch.compile raised {type(error).__name__}", file=sys.stderr)
    return workloads
