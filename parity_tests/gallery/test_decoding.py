"""`check_decoding` passes the gallery's caches, and names every bug that is injected into them."""

import tomllib

import pytest
import torch

from parity_tests import Unexplained, check_decoding
from parity_tests.gallery import cached_translator, growing_cache
from parity_tests.gallery.loading import GALLERY_DIRECTORY, load_model_file
from reference.errors import InputError, ParityError

BUGS = tomllib.loads((GALLERY_DIRECTORY / "decoding_bugs.toml").read_text(encoding="utf-8"))["bug"]


def check_decoding_file(name, old="", new=""):
    module = load_model_file(name, old, new)
    return check_decoding(module.Model(), module.decode, pad=module.PAD)


@pytest.mark.parametrize(
    ("name", "expected_summary"),
    [
        ("growing_cache", "token by token, after a prefill of 4 tokens, and in a second call"),
        ("static_cache", "a batch size of 1, and up to 20 tokens"),
        ("cached_translator", "a batch size of 2, and up to 8 tokens"),
    ],
)
def test_a_correct_cache_passes_and_the_summary_states_what_was_checked(name, expected_summary):
    assert expected_summary in check_decoding_file(name)


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: f"{bug['model']}: {bug['message']}")
def test_an_injected_bug_is_named_with_its_line(bug):
    with pytest.raises(ParityError) as failure:
        check_decoding_file(bug["model"], bug["old"], bug["new"])
    assert not isinstance(failure.value, Unexplained)
    assert bug["message"] in str(failure.value)
    assert bug.get("line", "") in str(failure.value)


def test_zero_initialized_weights_do_not_hide_a_bug():
    module = load_model_file("growing_cache", "is_causal=past is None", "is_causal=True")
    model = module.Model().requires_grad_(False)
    model.head.weight.zero_()
    with pytest.raises(ParityError, match="top-left"):
        check_decoding(model, module.decode)


def decode_without_cache(model, ids):
    return torch.stack([model(ids[:, : position + 1])[0][:, -1] for position in range(ids.size(1))], dim=1)


@pytest.mark.parametrize("decode", [decode_without_cache, lambda model, ids: model(ids)])
def test_decoding_without_a_cache_does_not_pass(decode):
    with pytest.raises(Unexplained, match="no cache was checked"):
        check_decoding(growing_cache.Model(), decode)


def test_a_bug_is_located_under_inference_mode():
    module = load_model_file("growing_cache", "is_causal=past is None", "is_causal=True")
    with pytest.raises(ParityError, match="(?s)blocks.0.*top-left"):
        check_decoding(module.Model(), torch.inference_mode()(module.decode))


def test_a_decode_that_returns_only_the_last_logits_is_checked():
    module = load_model_file("cached_translator", "offset=len(self.cache)", "offset=0")
    with pytest.raises(ParityError, match="The token at position 1 gets the encoding of position 0"):
        check_decoding(module.Model(), lambda model, source, target: module.decode(model, source, target)[:, -1], pad=1)


def test_a_model_that_rejects_float64_is_checked_in_float32():
    class Float32Model(growing_cache.Model):
        def forward(self, ids, cache=None):
            assert self.head.weight.dtype == torch.float32
            return super().forward(ids, cache)

    assert "in float32" in check_decoding(Float32Model(), growing_cache.decode)


def test_a_decode_that_ignores_the_copy_is_rejected():
    model = growing_cache.Model()
    with pytest.raises(InputError, match="must use the model that they are given"):
        check_decoding(model, lambda model_copy, ids: growing_cache.decode(model, ids, prefill_length=1))


def test_the_model_its_cache_and_the_random_state_are_unchanged():
    model = cached_translator.Model()
    weight = model.head.weight.clone()
    rng_state = torch.get_rng_state()
    check_decoding(model, cached_translator.decode, pad=cached_translator.PAD)
    assert model.training
    assert model.cache == []
    assert torch.equal(model.head.weight, weight)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("decode", "message"),
    [
        (None, r"pass a function decode\(model, ids\)"),
        (lambda model, ids: [model(ids)[0]], "decode returned a list"),
        (lambda model, source, target: None, "the same arguments as the full pass"),
        (lambda model, ids: model(ids)[0].argmax(dim=-1), r"decode returned the shape \(2, 8\)"),
    ],
)
def test_an_invalid_decode_is_rejected(decode, message):
    with pytest.raises(InputError, match=message):
        check_decoding(growing_cache.Model(), decode)
