"""`check_training` passes the gallery's training steps, and names every bug that is injected into them."""

import tomllib

import pytest
import torch
import torch.nn.functional as F

from parity_tests import Unexplained, check_training
from parity_tests.gallery import training_steps
from parity_tests.gallery.loading import GALLERY_DIRECTORY, load_model_file
from parity_tests.gallery.training_steps import PAD, LanguageModel, Translator
from reference.errors import InputError, ParityError

BUGS = tomllib.loads((GALLERY_DIRECTORY / "training_bugs.toml").read_text(encoding="utf-8"))["bug"]


@pytest.fixture(autouse=True)
def seed_weights():
    torch.manual_seed(0)


def check_setup(setup, old="", new=""):
    model_class, make_step = load_model_file("training_steps", old, new).SETUPS[setup]
    return check_training(model_class(), make_step)


def check_loss(model, compute_loss, **options):
    """Check a plain SGD step whose loss is `compute_loss(model, ids)`."""

    def make_step(model_copy):
        optimizer = torch.optim.SGD(model_copy.parameters(), lr=0.01)

        def step(ids):
            optimizer.zero_grad()
            compute_loss(model_copy, ids).backward()
            optimizer.step()

        return step

    return check_training(model, make_step, **options)


@pytest.mark.parametrize("setup", training_steps.SETUPS)
def test_a_correct_step_passes(setup):
    assert "each of 72 labels is the next token; padding is ignored" in check_setup(setup)


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: f"{bug['setup']}: {bug['message']}")
def test_an_injected_bug_is_named_with_its_line(bug):
    with pytest.raises(ParityError) as failure:
        check_setup(bug["setup"], bug["old"], bug["new"])
    assert not isinstance(failure.value, Unexplained)
    _, *findings = str(failure.value).split("\n\n")
    assert len(findings) == 1
    assert bug["message"] in findings[0]
    assert bug.get("line", "") in findings[0]


def test_a_step_that_takes_sequence_first_ids_passes():
    def compute_loss(model, ids):
        return F.cross_entropy(model(ids[:1], ids[:-1]).flatten(0, 1), ids[1:].flatten(), ignore_index=PAD)

    model = Translator()
    model.source_tokens = model.target_tokens
    assert "each of 72 labels is the next token" in check_loss(model, compute_loss)


def test_a_masked_token_objective_passes():
    def compute_loss(model, ids):
        is_masked = (torch.rand(ids.shape) < 0.2) & (ids != PAD)
        return F.cross_entropy(model(ids.masked_fill(is_masked, 1))[is_masked], ids[is_masked])

    assert "is the masked token" in check_loss(LanguageModel(), compute_loss)


def test_without_a_padding_id_every_position_has_a_label():
    summary = check_loss(LanguageModel(), lambda model, ids: model(ids, labels=ids), pad=None)
    assert "each of 96 labels" in summary
    assert "padding" not in summary


def test_an_unknown_loss_is_unexplained():
    with pytest.raises(Unexplained, match="not that of a cross-entropy"):
        check_loss(LanguageModel(), lambda model, ids: model(ids).square().mean())


def test_the_high_loss_of_a_trained_model_on_random_tokens_is_not_a_bug():
    model = LanguageModel()
    torch.nn.init.normal_(model.layer.norm2.weight, mean=200)
    assert "The first loss was not checked" in check_training(model, training_steps.make_warm_up_step)


def test_the_model_and_the_random_state_are_unchanged():
    model = LanguageModel()
    weight = model.tokens.weight.clone()
    rng_state = torch.get_rng_state()
    check_training(model, training_steps.make_accumulating_step)
    assert torch.equal(model.tokens.weight, weight)
    assert model.tokens.weight.grad is None
    assert model.positions.requires_grad
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_a_step_that_would_train_the_original_model_is_rejected():
    model = LanguageModel()
    with pytest.raises(InputError, match="uses the parameters of the original model"):
        check_training(model, lambda model_copy: training_steps.make_manual_step(model))
    assert model.tokens.weight.grad is None


@pytest.mark.parametrize("step", [None, lambda: None])
def test_an_invalid_step_is_rejected(step):
    with pytest.raises(InputError, match=r"must return .*step\(ids\)"):
        check_training(LanguageModel(), lambda model: step)
