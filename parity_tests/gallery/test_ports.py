"""`compare_models` passes the gallery's port in every precision, and names every bug that is injected into it."""

import copy
import tomllib

import pytest
import torch
from torch import nn

from parity_tests import Unexplained, compare_models
from parity_tests.gallery import port
from parity_tests.gallery.loading import GALLERY_DIRECTORY, load_model_file
from reference.errors import InputError, ParityError

BUGS = tomllib.loads((GALLERY_DIRECTORY / "port_bugs.toml").read_text(encoding="utf-8"))["bug"]
IDS = torch.randint(port.VOCABULARY_SIZE, (3, 10), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def original():
    torch.manual_seed(0)
    return port.Original()


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_correct_port_passes_in_either_direction(original, precision):
    converted = port.convert_model(original).to(getattr(torch, precision))
    assert f"agree in {precision}" in compare_models(original, converted, IDS)
    assert f"agree in {precision}" in compare_models(converted, original, IDS)


def assert_bug_is_named(original, bug, dtype):
    converted = load_model_file("port", bug["old"], bug["new"]).convert_model(original).to(dtype)
    with pytest.raises(ParityError) as failure:
        compare_models(original, converted, IDS)
    first_finding = str(failure.value).split("\n\n")[1].partition("See also")[0]
    assert bug["message"] in first_finding
    assert bug["line"] in first_finding


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug["message"])
def test_an_injected_bug_is_named_with_its_line(original, bug):
    assert_bug_is_named(original, bug, torch.float32)


@pytest.mark.parametrize("bug", BUGS[:6], ids=lambda bug: bug["message"])
def test_a_wrong_weight_is_named_in_bfloat16(original, bug):
    assert_bug_is_named(original, bug, torch.bfloat16)


def test_wrong_attention_scores_fail_even_if_bfloat16_hides_them_in_the_output(original):
    for block in original.h:
        block.qkv.weight.data *= 0.1  # attention is nearly uniform, as after a standard initialization
    converted = port.convert_model(original).bfloat16()
    compare_models(original, converted, IDS)
    key_weight = converted.layers[1].attention.key.weight
    key_weight.data = key_weight.data.T
    with pytest.raises(ParityError, match="(?s)attention scores differ.*layers.1.attention.key.weight is transposed"):
        compare_models(original, converted, IDS)


def test_all_the_weights_that_were_never_loaded_are_counted(original):
    with pytest.raises(ParityError, match=r"(?s)embedding.weight was probably never loaded.*There are 8 more"):
        compare_models(original, port.Port(), IDS)


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4)
        self.experts = nn.Linear(8, 4 * 8)

    def forward(self, states):
        _, expert_indices = self.router(states).topk(1)
        outputs = self.experts(states).unflatten(1, (4, 8))
        return outputs[torch.arange(len(states)), expert_indices[:, 0]]


def test_a_near_tie_between_experts_is_not_a_difference_but_a_wrong_router_is():
    torch.manual_seed(0)
    expected = MixtureOfExperts()
    actual = copy.deepcopy(expected).bfloat16()
    states = torch.randn(1000, 8)
    assert (expected.router(states).argmax(dim=1) != actual.router(states.bfloat16()).argmax(dim=1)).any()
    compare_models(expected, actual, states)
    actual.router.reset_parameters()
    with pytest.raises(ParityError, match="router.weight was probably never loaded"):
        compare_models(expected, actual, states)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, states):
        return self.function(states)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda states: (states, states.cos()), r"computes cos\(\), where expected computes sin\(\)"),
        (lambda states: (states, states.sin().sqrt()), "contains NaN"),
        (lambda states: states[0], r"the shape \(4,\), not \(3, 4\)"),
    ],
)
def test_every_output_is_compared(function, message):
    expected = Function(lambda states: (states, states.sin()))
    with pytest.raises(ParityError, match=message):
        compare_models(expected, Function(function), torch.arange(12.0).view(3, 4))


def test_logits_for_the_last_position_alone_are_compared_there(original):
    last_position_model = nn.Sequential(original, Function(lambda logits: logits[:, -1:]))
    assert "at the last position agree" in compare_models(original, last_position_model, IDS)


@pytest.mark.parametrize(
    ("function", "message"),
    [(torch.zeros_like, "0 everywhere"), (lambda states: (1000 * states).sin(), "cannot be compared in bfloat16")],
)
def test_a_comparison_that_could_not_fail_does_not_pass(function, message):
    with pytest.raises(Unexplained, match=message):
        compare_models(Function(function), Function(function), torch.linspace(1, 2, 50, dtype=torch.bfloat16))


def test_the_models_and_the_inputs_are_unchanged():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(2, 2))
    states = torch.tensor([[-1.0, 1.0]])
    rng_state = torch.get_rng_state()
    compare_models(model, model, states)
    assert model.training
    assert states.tolist() == [[-1.0, 1.0]]
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_missing_or_invalid_inputs_are_rejected(original):
    with pytest.raises(InputError, match="needs inputs"):
        compare_models(original, original)
    with pytest.raises(InputError, match="(?s)expected cannot run.*IndexError"):
        compare_models(original, original, IDS + 100)
