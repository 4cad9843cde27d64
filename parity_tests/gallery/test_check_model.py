"""The results of `check_model` other than named bugs: unexplained steps, invariants, options and isolation."""

import copy
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from parity_tests import Unexplained, check_model
from parity_tests.gallery import classic, parallel_alibi, small_gpt, stock_attention, textbook
from parity_tests.gallery.loading import check_model_file, load_model_file
from reference.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")
MANUAL_PATH = Path(__file__).parents[2] / "docs" / "checking.md"
UNKNOWN_GATE = ("return self.output(head_outputs.", "return self.output((head_outputs * q.sin()).")


def test_the_model_and_the_global_state_are_unchanged():
    model = textbook.Model()
    expected_state = copy.deepcopy(model.state_dict())
    ids = torch.ones(2, 3, dtype=torch.long)
    model(ids, ids)  # the model now keeps attention weights that have a grad_fn
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()[1]
    python_state = random.getstate()
    with torch.no_grad():
        check_model(model)
    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert np.array_equal(np.random.get_state()[1], numpy_state)
    assert random.getstate() == python_state
    assert torch.get_default_dtype() == torch.float32
    assert torch.backends.mha.get_fastpath_enabled()


def test_position_tables_may_be_stored_in_bfloat16():
    assert "sinusoidal positions" in check_model(classic.Model().bfloat16(), classic.call, pad=1)


def require_dtype(dtype):
    def call(model, ids):
        assert model.output.weight.dtype == dtype
        return model(ids)

    return call


@pytest.mark.parametrize(
    ("dtype", "ending"), [(torch.float32, "in float32"), (torch.bfloat16, "too few for finite differences")]
)
def test_a_model_that_rejects_float64_is_checked_in_its_own_precision(dtype, ending):
    assert check_model(small_gpt.Model().to(dtype), require_dtype(dtype)).endswith(ending)
    buggy_model = load_model_file("small_gpt", "is_causal=True", "is_causal=True, scale=1.0").Model()
    with pytest.raises(AssertionError, match="without the 1/√d scale"):
        check_model(buggy_model.to(dtype), require_dtype(dtype))


def test_a_wrong_gradient_is_found_in_float32():
    model = load_model_file("small_gpt", "(q, k, v, is", "(q, k, v.detach(), is").Model()
    with pytest.raises(AssertionError, match="cut from the graph"):
        check_model(model, require_dtype(torch.float32))


@pytest.mark.parametrize(
    ("change", "cited_source", "later_scope"),
    [
        (("small_gpt", "nn.GELU()", "nn.Softsign()"), "self.mlp(", "decoder.1.self_attention"),
        (("small_gpt", *UNKNOWN_GATE), "q.sin()", "decoder.1.feed_forward"),
        (("small_gpt", "self.mlp_norm(x)", "x / x.abs().mean(-1, True)"), "x.abs()", "decoder.1.self_attention"),
        (("small_gpt", "self.blocks(x))), None", "self.blocks(x))).sinh(), None"), "sinh", "decoder.1.feed_forward"),
        (("small_gpt", "x + self.mlp(self.mlp_norm(x))", "x"), "self.output(", "decoder.0.self_attention"),
        (("head_by_head", "x + self.mlp(x)", "x.lerp(self.mlp(x), 0.3)"), "lerp", "decoder.0.self_attention"),
        (("modern_decoder", "torch.tanh(scores", "torch.atan(scores"), "softmax", "decoder.0.feed_forward"),
        (("modern_decoder", "[:, None] * freq", "[:, None] ** 0.9 * freq"), "angles.cos()", "decoder.0.feed_forward"),
        (
            ("modern_decoder", "v = split_heads", "k = k.sin()\n        v = split_heads"),
            "k.sin()",
            "decoder.0.feed_forward",
        ),
        (("parallel_alibi", "* distances\n", "* distances**2\n"), "scaled_dot", "decoder.0.feed_forward"),
        (("masked_encoder", "positions(positions)", "positions(positions * 2)"), "positions * 2", "encoder.1"),
        (("experts", "top_logits.softmax", "top_logits.neg().softmax"), "index_add", "decoder.0.self_attention"),
        (("experts", "values**2, -1", "values**4, -1"), "output.numpy()", "decoder.0.feed_forward"),
    ],
)
def test_an_unknown_step_is_unexplained_and_the_rest_is_verified(change, cited_source, later_scope):
    with pytest.raises(Unexplained) as failure:
        check_model_file(*change)
    findings, _, verified = str(failure.value).partition("Verified:")
    assert cited_source in findings
    assert later_scope in verified


def test_a_bug_after_an_unknown_step_is_named():
    module = load_model_file("small_gpt", *UNKNOWN_GATE)
    module.Block.forward = lambda self, x: self.mlp(self.mlp_norm(x + self.self_attention(self.attention_norm(x))))
    with pytest.raises(AssertionError, match=r"(?s)fails the check.*without its residual connection.*q\.sin"):
        check_model(module.Model())


def test_a_step_that_differs_only_on_long_inputs_is_unexplained():
    with pytest.raises(Unexplained, match="Short inputs agree, but 40 tokens do not"):
        check_model_file("stock_encoder", "(x, causal_mask)", "(x, causal_mask + causal_mask.T.tril(-9).triu(-9))")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (("textbook", "/ 10000 **", "/ 9000 **"), "sinusoidal positions with base 9,000"),
        (("head_by_head", "x + self.mlp(x)", "0.9 * x + 0.5 * self.mlp(x)"), "scaled updates"),
        (("head_by_head", "x + self.mlp(x)", "self.mlp(x).add_(x)"), "pre-norm"),
        (("small_gpt", "self.tokens(ids) + self", "0 + self.tokens(ids) + self"), "learned positions"),
        (("small_gpt", "self.blocks(x))), None", "self.blocks(x))) / 8, None"), "returns logits × 0.125"),
        (("small_gpt", "self.output(self.norm(self.blocks(x)))", "self.blocks(x)"), "returns hidden states"),
        (("small_gpt", "self.blocks(x)", "torch.utils.checkpoint.checkpoint(self.blocks, x)"), "2 layers"),
        (("modern_decoder", "x + self.norms[3](update)", "x + update"), "sandwich norms and pre-norm"),
        (("experts", "top_logits.softmax(dim=-1)", "top_logits.sigmoid()"), "(top-2, sigmoid)"),
    ],
)
def test_the_parameters_of_a_design_are_inferred(change, phrase):
    assert phrase in check_model_file(*change)


def test_a_grouped_matmul_is_verified_by_its_values():
    module = load_model_file("experts")

    def run_experts(self, tokens, token_counts):
        offsets = token_counts.cumsum(0).int()
        hidden = torch._grouped_mm(tokens, self.expand, offsets)
        return torch._grouped_mm(hidden.relu(), self.contract, offsets)

    module.MixtureOfExperts.run_experts = run_experts
    assert "a mixture of 4 experts" in check_model(module.Model())


@pytest.mark.slow
def test_a_compiled_model_with_flex_attention_is_verified_by_its_values():
    from torch.nn.attention.flex_attention import flex_attention

    def cap_and_mask(score, row, head, query_index, key_index):
        return torch.where(query_index >= key_index, 5 * torch.tanh(score / 5), -torch.inf)

    module = load_model_file("experts")
    module.Model.forward.__globals__["compute_attention"] = lambda q, k, v: flex_attention(q, k, v, cap_and_mask)
    assert "scores soft-capped at 5" in check_model(torch.compile(module.Model()))


class LowRankAdapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(layer.in_features, 2), nn.Linear(2, layer.out_features))

    def forward(self, x):
        return self.layer(x) + 2 * self.adapter(x)


def test_low_rank_adapters_are_part_of_their_projection():
    model = small_gpt.Model()
    model.blocks[0].qkv = LowRankAdapter(model.blocks[0].qkv)
    assert "low-rank adapters" in check_model(model)


def test_allow_accepts_only_the_named_choice():
    unbiased_variance = ("textbook", "unbiased=False", "unbiased=True")
    with pytest.raises(AssertionError, match=r'pass allow=\["std"\]'):
        check_model_file(*unbiased_variance, allow=["attention_scale"])
    description = check_model_file(*unbiased_variance, allow=["std"])
    assert "accepted as deliberate: layer_norm with the variance divided by n − 1" in description


def test_allow_cannot_accept_a_bug_that_is_never_a_choice():
    with pytest.raises(AssertionError, match="merged by a reshape alone"):
        check_model_file(
            "small_gpt", "head_outputs.transpose(1, 2).flatten(2)", "head_outputs.reshape(x.shape)", allow=["merged"]
        )


def test_left_padding_needs_positions_that_skip_it():
    with pytest.raises(AssertionError, match="positions that count the left padding"):
        check_model(small_gpt.Model(), padding_side="left")


def test_an_encoder_checked_as_a_decoder_gets_advice():
    with pytest.raises(AssertionError, match="pass causal=False"):
        check_model_file("masked_encoder", causal=True)


@pytest.mark.parametrize(
    ("change_logits", "message"),
    [
        (lambda logits, source: logits + logits.mean(1, keepdim=True), "later tokens change"),
        (lambda logits, source: logits + logits.mean(0), "the other rows of the batch change"),
        (lambda logits, source: logits * len(logits), "depend on the size of its batch"),
        (lambda logits, source: logits * source.size(1), "padding changes"),
        (lambda logits, source: logits + torch.rand(1), "two runs on the same ids give different logits"),
        (lambda logits, source: logits * 2 - logits.detach(), "does not get the right gradient"),
        (lambda logits, source: (logits - 100).log(), "not finite"),
    ],
)
def test_a_violated_invariant_fails_a_model_that_matches_no_known_bug(change_logits, message):
    def call(model, source, target):
        return change_logits(model(source, target), source)

    with pytest.raises(AssertionError, match=message) as failure:
        check_model(stock_attention.Model(), call, pad=2)
    assert not isinstance(failure.value, Unexplained)


def test_an_id_that_is_banned_with_minus_infinity_is_not_a_failure():
    with pytest.raises(Unexplained, match="index_fill"):
        check_model(small_gpt.Model(), lambda model, ids: model(ids)[0].index_fill(2, torch.tensor([0]), -torch.inf))


def test_a_model_without_positions_violates_the_order_invariant():
    with pytest.raises(AssertionError, match="the order of the source makes no difference"):
        check_model_file("textbook", "rows + self.positions[: ids.size(1)]", "rows")


def test_several_bugs_are_reported_together():
    module = load_model_file("textbook", "scores.softmax(dim=-1)", "(scores * math.sqrt(6)).softmax(dim=-1)")
    with pytest.raises(AssertionError, match="(?s)without the 1/√d scale.*a softmax at the end"):
        check_model(module.Model(), lambda model, source, target: model(source, target).exp())


def test_one_head_needs_no_output_projection():
    model = load_model_file("small_gpt", "HEAD_COUNT = 2", "HEAD_COUNT = 1").Model()
    for block in model.blocks:
        block.output = nn.Identity()
    assert "1 head," in check_model(model)


def test_a_bug_in_the_last_of_many_layers_is_found():
    model = load_model_file("textbook", "range(2))", "range(30))").Model()
    model.encoder[-1].attention = load_model_file("textbook", " / math.sqrt(q.size(-1))", "").Attention()
    with pytest.raises(AssertionError, match="to differ is encoder.29.self_attention.scores"):
        check_model(model)


def test_a_wrong_scale_is_found_when_the_scores_are_tiny():
    model = load_model_file("small_gpt", "is_causal=True", "is_causal=True, scale=1.0").Model()
    for block in model.blocks:
        for weight in block.qkv.requires_grad_(False).parameters():
            weight[: small_gpt.WIDTH] *= 1e-9
    with pytest.raises(AssertionError, match="without the 1/√d scale"):
        check_model(model)


@pytest.mark.skipif(not MANUAL_PATH.exists(), reason="needs a checkout")
def test_the_manual_shows_the_actual_report(tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"^```\w+\n(.*?)^```", MANUAL_PATH.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    program, expected_output = blocks[:2]
    monkeypatch.chdir(tmp_path)
    Path("gpt.py").write_text(program, encoding="utf-8")
    runpy.run_path("gpt.py")
    assert capsys.readouterr().out == expected_output


def test_the_padding_id_is_suggested_and_can_be_none():
    with pytest.raises(AssertionError, match="pass pad=2"):
        check_model(stock_attention.Model())
    assert check_model(stock_attention.Model(), pad=None).endswith("without padding")


GPT = small_gpt.Model()


@pytest.mark.parametrize(
    ("build_model", "options", "message"),
    [
        (lambda: small_gpt.Model, {}, "an instance of nn.Module"),
        (classic.Model, {}, r"needs \(source, target, causal_mask, source_padding, target_padding\)"),
        (lambda: GPT, {"call": lambda model, ids: GPT(ids)}, "must use the model that it is given"),
        (small_gpt.Model, {"call": lambda model, ids: None}, "must return the logits"),
        (parallel_alibi.Model, {"call": lambda model, ids: model(ids)[:, -1:]}, "one vector for each row"),
        (lambda: nn.Sequential(nn.Embedding(9, 4), nn.LazyLinear(9)), {}, "run it once first"),
        (small_gpt.Model, {"pad": 40}, "only 40 rows"),
        (small_gpt.Model, {"pad": "<pad>"}, "pad must be a token id"),
        (small_gpt.Model, {"padding_side": "both"}, "padding_side must be"),
        (small_gpt.Model, {"allow": [""]}, "allow must list names"),
        (lambda: small_gpt.Model().requires_grad_(False), {}, "no trainable parameters"),
    ],
)
def test_an_invalid_argument_raises_input_error(build_model, options, message):
    with pytest.raises(InputError, match=message):
        check_model(build_model(), **options)


def test_logits_in_another_layout_are_rejected():
    with pytest.raises(AssertionError, match=r"shape \(5, 3, 40\), not \(batch, target, vocabulary\)"):
        check_model(GPT, lambda model, ids: model(ids)[0].transpose(0, 1))


@pytest.mark.slow
def test_the_checkers_import_without_pytest_and_transformers():
    program = "import sys; sys.modules['pytest'] = sys.modules['transformers'] = None; import parity_tests"
    subprocess.run([sys.executable, "-c", program], check=True)
