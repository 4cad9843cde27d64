"""Resolving a request into settings: `resolve_config` once per run, and `resolve_machine_config` at every start."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from reference.config import ModelConfig
from reference.errors import require
from reference.recipe import Recipe
from torch_impl.corpus.prepare import PreparedCorpus
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.reports.tensorboard_log import require_tensorboard
from torch_impl.runs.auto_tuning import (
    Workload,
    apply_defaults,
    auto_tune,
    auto_tune_vocab_size,
    count_parameters,
    get_max_batch_tokens,
)
from torch_impl.runs.hardware import adapt_to_device, estimate_throughput, is_worth_compiling, select_common_recipe
from torch_impl.runs.request import MACHINE_SETTINGS, Request
from torch_impl.training.distributed import ProcessGroup
from torch_impl.training.presets import Preset, get_preset, select_preset

MAX_PARAMETERS = 10**9  # the parity check holds several float64 copies of the weights


class ResolvedConfig(NamedTuple):
    preset_name: str
    settings: Preset
    tokens_per_minute: float  # 0 if no setting depends on it


def resolve_config(
    request: Request, corpus: PreparedCorpus, data: TokenPairs, *, device: torch.device, process_count: int
) -> ResolvedConfig:
    """Return the settings of a new run, which run.json stores. `data` holds the token ids of `corpus`."""
    # 1. The preset is the requested one, or the default for the corpus size.
    preset_name = request.preset or select_preset(corpus.clean_pair_count)

    # 2. The user's overrides replace the preset's values. Fine-tuning takes the architecture of --init-from.
    settings = get_requested_settings(request, preset_name)

    # 3. `vocab_size` was an upper limit for the tokenizer. The model gets the tokenizer's actual size.
    settings = settings.with_overrides({"vocab_size": len(corpus.tokenizer)})

    # 4. The throughput at the largest batch size converts between minutes and tokens.
    max_batch_tokens = get_max_batch_tokens(data, device) * process_count
    benchmark_settings = apply_defaults(settings, {"batch_tokens": max_batch_tokens}, request.overrides)
    tokens_per_minute = estimate_throughput(benchmark_settings, data, device, process_count)

    # 5. Auto-tuning adjusts the settings that the user did not override.
    workload = Workload(
        data=data,
        clean_pair_count=corpus.clean_pair_count,
        device=device,
        process_count=process_count,
        tokens_per_minute=tokens_per_minute,
        is_fine_tuning=request.pretrained_model is not None,
    )
    settings = auto_tune(settings, request.overrides, workload)
    return ResolvedConfig(preset_name, settings, tokens_per_minute)


def resolve_machine_config(
    request: Request,
    stored_settings: Preset,
    data: TokenPairs,
    *,
    device: torch.device,
    process_group: ProcessGroup,
    tokens_per_minute: float,
) -> Preset:
    """Return `stored_settings` adapted to this machine, which may differ from the one that started the run.

    `tokens_per_minute` is the result of `resolve_config`, or 0 when resuming.
    """
    # 1. The machine settings come from this request, not from run.json.
    machine_settings = {name: request.overrides.get(name, getattr(Recipe, name)) for name in MACHINE_SETTINGS}
    settings = stored_settings.with_overrides(machine_settings)

    # 2. The throughput determines whether the run is long enough to compile.
    tokens_per_minute = tokens_per_minute or estimate_throughput(settings, data, device, process_group.size)
    [tokens_per_minute] = process_group.all_reduce_max(tokens_per_minute)
    is_long_run = is_worth_compiling(settings, data, device, tokens_per_minute)

    # 3. The device determines the precision, the accumulation and the compilation.
    recipe = adapt_to_device(settings, device, process_count=process_group.size, is_long_run=is_long_run)

    # 4. All ranks use the same values, even if their devices differ.
    recipe = select_common_recipe(process_group.all_gather(recipe))
    return Preset(settings.model, recipe)


def resolve_vocab_size(request: Request, clean_pair_count: int) -> int:
    """Return the maximum size of a new tokenizer, which is trained before `resolve_config` can run."""
    settings = get_requested_settings(request, request.preset or select_preset(clean_pair_count))
    return auto_tune_vocab_size(settings, request.overrides, clean_pair_count)


def get_requested_settings(request: Request, preset_name: str | None = None) -> Preset:
    """Return a preset with the request's overrides. The default is `request.preset`, or else `small`."""
    preset = get_preset(preset_name or request.preset or "small")
    if request.pretrained_model:
        return inherit_model(preset, request.pretrained_model.config, request.overrides, option="--init-from")
    return preset.with_overrides(request.overrides)


def inherit_model(preset: Preset, config: ModelConfig, overrides: Mapping[str, Any], *, option: str) -> Preset:
    """Return the architecture `config` with the preset's recipe, at a tenth of its learning rate to limit forgetting.

    Raise `InputError`, naming the command-line `option`, if `overrides` would change the architecture.
    """
    fine_tuning_overrides = {"learning_rate": preset.recipe.learning_rate / 10, **overrides}
    settings = Preset(config, preset.recipe).with_overrides(fine_tuning_overrides)
    architecture_fields = [name for name in ModelConfig.get_field_names() if name not in ("dropout", "inner_dropout")]
    changed_fields = [name for name in architecture_fields if getattr(settings.model, name) != getattr(config, name)]
    require(
        not changed_fields,
        f"{option} fixes the model's {', '.join(changed_fields)}: override only dropout and recipe settings",
    )
    return settings


def validate_request(request: Request) -> None:
    """Raise `InputError` for an invalid option or setting, before any corpus is read."""
    require(request.limit is None or request.limit > 0, f"--limit must be at least 1, not {request.limit}")
    _validate_tokenizer_options(request)
    settings = get_requested_settings(request)
    validate_model_size(settings.model)
    if settings.recipe.tensorboard:
        require_tensorboard()


def _validate_tokenizer_options(request: Request) -> None:
    tokenizers = request.pretrained_tokenizers
    options = []
    if tokenizers.joint:
        options.append("--tokenizer")
    if tokenizers.source:
        options.append("--source-tokenizer")
    if tokenizers.target:
        options.append("--target-tokenizer")
    if not options:
        return
    option_names = " and ".join(options)
    require(not request.init_from, f"--init-from uses that model's tokenizer: remove {option_names}")
    require(
        not tokenizers.joint or len(options) == 1,
        f"{option_names} conflict: pass --tokenizer for both languages, or --source-tokenizer and --target-tokenizer",
    )
    if tokenizers.joint or (tokenizers.source and tokenizers.target):
        require(
            "vocab_size" not in request.overrides,
            f"no tokenizer is trained with {option_names}, so vocab_size has no effect: remove that setting",
        )


def validate_model_size(config: ModelConfig) -> None:
    parameter_count = count_parameters(config)
    require(
        parameter_count <= MAX_PARAMETERS,
        f"the model would have {parameter_count:,} parameters, and the limit is {MAX_PARAMETERS:,}: "
        "reduce width, ffn_width, vocab_size or the number of layers",
    )
