"""The training step with Triton kernels: in bfloat16 on a GPU, or otherwise in float32 in Triton's interpreter."""

from contextlib import ExitStack
from unittest.mock import Mock, patch

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from parity_tests.strategies import configs, seeds
from reference.batch import BatchShape
from reference.config import ModelConfig
from reference.recipe import Recipe
from torch_impl.kernels import KERNEL_NAMES, KernelContext, find_unmet_requirement, get_common_requirements, load_kernel
from torch_impl.parity.cases import Case
from torch_impl.parity.compare import assert_within_tolerance
from torch_impl.parity.training import compare_step

pytest.importorskip("triton")
from torch_impl.kernels import attention, feed_forward, loss, residual  # noqa: E402

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RECIPE = Recipe(precision="bfloat16" if torch.cuda.is_available() else "float32", compile="never")
AUTOGRAD_FUNCTIONS = [
    residual._FusedAddNorm,
    attention._FusedAttention,
    feed_forward._FusedFeedForward,
    loss._FusedLinearCrossEntropy,
]
CONFIG = ModelConfig(vocab_size=300, width=128, heads=2, ffn_width=256, encoder_layers=1, decoder_layers=1)


def get_supported_names(config, row_length, device):
    context = KernelContext.from_device(device, config, row_length)
    return {name for name in KERNEL_NAMES if not find_unmet_requirement(load_kernel(name).get_requirements(context))}


@st.composite
def packings(draw):
    """The lengths of three pairs, and a shape of two rows. Two pairs fill one row, and the third has any length."""
    shape = BatchShape(2, draw(st.integers(20, 72)), draw(st.integers(20, 72)))
    pair_lengths = st.tuples(st.integers(1, shape.source_length - 1), st.integers(1, shape.target_length - 1))
    first_pair = draw(pair_lengths)
    second_pair = (shape.source_length - first_pair[0], shape.target_length - first_pair[1])
    third_pair = draw(pair_lengths)
    return (first_pair, second_pair, third_pair), shape


@st.composite
def kernel_configs(draw):
    """Configs that mostly meet the kernels' requirements, because other tests cover the unfused operations."""
    head_width = draw(st.sampled_from([32, 64, 26]))
    fixed_options = {
        "inner_dropout": 0.0,
        "biases": False,
        "norm_placement": "pre",
        "final_norm": True,
        "activation": "relu",
    }
    varying_option = draw(st.sampled_from(sorted(fixed_options)))
    del fixed_options[varying_option]
    sizes = {"head_widths": (head_width, head_width), "vocab_sizes": (100, 300), "ffn_widths": (12, 20)}
    config = draw(configs(**sizes, **fixed_options, encoder_layers=1, decoder_layers=1))
    return config.with_overrides({"ffn_width": 8 * config.ffn_width})


@pytest.mark.skipif(
    DEVICE.type == "cuda" and bool(find_unmet_requirement(get_common_requirements(DEVICE, "bfloat16"))),
    reason="no kernel runs on this GPU",
)
@settings(max_examples=settings().max_examples // 3)
@example(config=CONFIG, packing=(((70, 30), (58, 86), (1, 50), (30, 1)), BatchShape(2, 128, 116)), seed=0)
@example(
    config=CONFIG.with_overrides({"vocab_size": 9001, "dropout": 0.0}),
    packing=(((9, 8), (7, 9)), BatchShape(2, 16, 10)),
    seed=0,
)
@example(
    config=CONFIG.with_overrides({"norm": "layer"}),
    packing=(((30, 10), (34, 8), (1, 9)), BatchShape(2, 136, 18)),
    seed=0,
)
@given(config=kernel_configs(), packing=packings(), seed=seeds)
def test_exactly_the_supported_kernels_run_and_the_step_is_within_tolerance(config, packing, seed):
    lengths, shape = packing
    spies = {}
    with ExitStack() as stack:
        for name, function in zip(KERNEL_NAMES, AUTOGRAD_FUNCTIONS, strict=True):
            spies[name] = stack.enter_context(patch.object(function, "apply", Mock(wraps=function.apply)))
        assert_within_tolerance(compare_step(Case(config, lengths, seed), RECIPE, DEVICE, shape, KERNEL_NAMES))
    called_names = {name for name, spy in spies.items() if spy.called}
    row_length = max(shape.source_length, shape.target_length)
    assert called_names == get_supported_names(config, row_length, DEVICE)


@pytest.mark.parametrize(
    ("overrides", "expected_disabled"),
    [
        ({}, set()),
        ({"activation": "swiglu"}, {"feed_forward"}),
        ({"activation": "gelu"}, {"feed_forward"}),
        ({"norm_placement": "post"}, {"residual"}),
        ({"heads": 8}, {"attention"}),
        ({"inner_dropout": 0.1}, {"attention", "feed_forward"}),
        ({"biases": True}, {"attention", "feed_forward", "loss"}),
    ],
)
def test_an_unsupported_option_disables_only_the_affected_kernels(overrides, expected_disabled):
    supported_names = get_supported_names(CONFIG.with_overrides(overrides), row_length=64, device=torch.device("cpu"))
    assert set(KERNEL_NAMES) - supported_names == expected_disabled
