"""`python -m parity_tests.gallery`: check `transformers` architectures, and a tutorial model at its full size.

It prints a Markdown table. The models are built from small configs with random weights, so nothing is downloaded.
"""

import inspect
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

from parity_tests import Unexplained, check_model
from parity_tests.gallery import classic

# Each value applies to those of the names that a config has.
_COMMON_SETTINGS = {
    ("vocab_size",): 99,
    ("hidden_size", "d_model", "n_embd"): 32,
    ("num_hidden_layers", "num_layers", "n_layer", "encoder_layers", "decoder_layers"): 2,
    ("num_attention_heads", "num_heads", "n_head", "encoder_attention_heads", "decoder_attention_heads"): 4,
    ("num_key_value_heads",): 2,
    ("head_dim", "d_kv"): 8,
    ("intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"): 48,
    ("pad_token_id",): 1,
    ("bos_token_id", "eos_token_id", "decoder_start_token_id"): 2,
}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "GPT2LMHeadModel": {},
    "LlamaForCausalLM": {"rope_parameters": _LLAMA_3_ROPE},
    "Qwen3ForCausalLM": {},
    "Gemma2ForCausalLM": {"sliding_window": 16, "attn_implementation": "eager"},
    "Gemma3ForCausalLM": {"sliding_window": 16},
    "Olmo2ForCausalLM": {},
    "GPTNeoXForCausalLM": {"hidden_size": 64},
    "BloomForCausalLM": {},
    "MixtralForCausalLM": {},
    "BertForMaskedLM": {},
    "MarianMTModel": {"scale_embedding": True, "activation_function": "swish"},
    "T5ForConditionalGeneration": {},
    "WhisperForConditionalGeneration": {"max_source_positions": 20},
}


def build_model(class_name: str) -> nn.Module:
    model_class = getattr(transformers, class_name)
    config_names = inspect.signature(model_class.config_class.__init__).parameters
    settings = {name: value for names, value in _COMMON_SETTINGS.items() for name in names if name in config_names}
    return model_class(model_class.config_class(**settings | ARCHITECTURES[class_name]))


def print_row(name: str, model: nn.Module, call: Callable[..., Any] | None = None) -> None:
    start_time = time.process_time()
    try:
        result = f"Passes: {check_model(model, call, pad=1)}"
    except AssertionError as failure:
        verdict = "Unexplained" if isinstance(failure, Unexplained) else "Fails"
        result = f"{verdict}: {' '.join(str(failure).split())}"
    print(f"| {name} | {time.process_time() - start_time:.1f} | {result} |", flush=True)


def main() -> None:
    torch.manual_seed(0)
    print(f"transformers {transformers.__version__}\n\n| Model | CPU seconds | Result |\n|---|---|---|")
    for class_name in ARCHITECTURES:
        print_row(class_name, build_model(class_name))
    model = classic.Model(width=512, head_count=8, layer_count=6, ffn_width=2048, vocab_size=16_000, max_length=5000)
    print_row("nn.Transformer at its default size", model, classic.call)


if __name__ == "__main__":
    main()
