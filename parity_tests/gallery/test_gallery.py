"""`check_model` passes every model in the gallery, and names every bug that is injected into them."""

import re
import tomllib

import pytest

from parity_tests import Unexplained
from parity_tests.gallery.loading import GALLERY_DIRECTORY, check_model_file, read_model_source

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")
BUGS = tomllib.loads((GALLERY_DIRECTORY / "bugs.toml").read_text(encoding="utf-8"))["bug"]
EXPECTED_PHRASES = {
    "textbook": ["2+1 layers, width 24, 4 heads, separate projections, post-norm, LayerNorm, ε = 1e-12, no final norm"],
    "classic": ["fused projections, post-norm, LayerNorm, ε = 1e-5, a final norm, ReLU, sinusoidal positions,"],
    "toy": ["sinusoidal positions counted from 1, unscaled embeddings, separate embedding tables, untied output"],
    "small_gpt": ["pre-norm, LayerNorm, ε = 1e-5, a final norm, GELU, learned positions, unscaled embeddings, tied"],
    "head_by_head": ["1 layer, width 12, 3 heads, separate projections, pre-norm"],
    "einsums": ["2 heads, separate projections, pre-norm, LayerNorm, ε = 1e-6, a final norm, GELU (tanh form)"],
    "llama": ["RMSNorm, ε = 1e-6, a final norm, SwiGLU, rotary positions (interleaved pairs, base 500,000)"],
    "stock_attention": ["in halves counted from 1, embeddings × √d, a norm after the embedding, one embedding table"],
    "stock_encoder": ["2 layers, width 8, 1 head, fused projections, pre-norm, LayerNorm and RMSNorm"],
    "folded_heads": ["pre-norm, LayerNorm, ε = 1e-5, no final norm, gated GELU, rotary positions (pairs in halves"],
    "modern_decoder": [
        "4 heads (2 for keys and values), separate projections, sandwich norms",
        "squared ReLU, rotary positions (pairs in halves, scaled frequencies, on 75% of the features), embeddings × 3",
        "logits soft-capped at 25, QK-norm, scores × 0.3 instead of 1/√8",
        "a sliding window of 12 tokens, scores soft-capped at 40",
    ],
    "parallel_alibi": ["ALiBi", "parallel residuals", "with left padding"],
    "masked_encoder": ["2 layers", "segment embeddings", "a prediction head", "one set of weights for several layers"],
    "speech": ["a learned relative position bias", "scores × 1 instead of 1/√6", "a source of float features"],
    "experts": ["RMSNorm, ε = 1e-6,", "a mixture of 4 experts (top-2, renormalized softmax)"],
}


@pytest.mark.parametrize("name", EXPECTED_PHRASES)
def test_a_correct_model_passes_and_is_described(name):
    description = check_model_file(name)
    assert [phrase for phrase in EXPECTED_PHRASES[name] if phrase not in description] == [], description
    assert "without gradients" not in description


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: f"{bug['model']}: {bug['message']}")
def test_an_injected_bug_is_named_with_its_line(bug):
    with pytest.raises(AssertionError, match="fails the check") as failure:
        check_model_file(bug["model"], bug["old"], bug["new"])
    assert not isinstance(failure.value, Unexplained)
    paragraphs = [paragraph for paragraph in str(failure.value).split("\n\n") if bug["message"] in paragraph]
    assert paragraphs, str(failure.value)
    if "cited_line" in bug:
        assert bug["cited_line"] in paragraphs[0]
    else:
        preceding_source = read_model_source(bug["model"]).partition(bug["old"])[0]
        line_number = preceding_source.count("\n") + 1
        assert re.search(rf"model\.py:{line_number}\b", paragraphs[0]), paragraphs[0]
