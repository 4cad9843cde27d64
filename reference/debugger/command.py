"""The two modes of `python -m reference`: inspect the translation of one sentence, or train the toy model."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

from reference.backward.options import DEFAULT_RECIPE, override_recipe
from reference.backward.tape import get_by_path
from reference.backward.training import sample_dropout_masks
from reference.batch import make_batch
from reference.config import ModelConfig, SearchConfig
from reference.debugger.break_names import find_breakpoint, find_tensor
from reference.debugger.print_backward import print_training_step
from reference.debugger.print_forward import (
    print_cross_attention,
    print_sentence_pair,
    print_tensor,
    print_tensor_summaries,
    print_top_predictions,
)
from reference.debugger.print_search import print_search
from reference.debugger.session import DebugSession
from reference.debugger.stops import Breakpoint, StepCondition, run_to_breakpoint
from reference.debugger.toy import create_toy_session, print_training, print_training_result
from reference.errors import InputError, require
from reference.runtime.console import validate_argument_encoding
from reference.runtime.overrides import parse_overrides
from reference.runtime.translator import ReferenceTranslator, TracedTranslation, load
from reference.search import get_allowed_tokens
from reference.text.normalization import normalize, sanitize_output
from reference.text.sentences import MAX_SENTENCE_CHARACTERS
from reference.weights import get_weight_specs

DEFAULT_SENTENCE = "猫が好きです。"
SINGLE_STEP_RECIPE = override_recipe(DEFAULT_RECIPE, {"steps": 1, "learning_rate": 1e-4})
FIRST_TENSOR_NAME = "encoder.embedding.rows"  # where --pdb stops


@dataclasses.dataclass(frozen=True)
class Options:
    """The command-line options. `reference/__main__.py` has their help texts."""

    text: str | None
    model_directory: str | None
    target: str | None
    search: bool
    beam: int | None
    train: bool
    overrides: Sequence[str]
    verbose: bool
    show_name: str | None
    pdb: bool
    break_name: str | None
    step: int | None

    def __post_init__(self) -> None:
        require(self.step is None or self.step >= 1, f"--step must be at least 1, not {self.step}")
        require(self.break_name != "", "--break needs a name: --all lists the trace names")
        require(
            not self.has_breakpoint or self.show_name is None,
            "--show cannot be combined with --pdb, --break or --step: at the breakpoint, call show(array)",
        )
        sentence_options = (self.text, self.model_directory, self.target, self.beam)
        has_sentence_option = self.search or any(value is not None for value in sentence_options)
        require(
            not (self.train and has_sentence_option),
            "--train uses a built-in model and corpus: remove TEXT, --model, --target, --beam and --search",
        )

    @property
    def has_breakpoint(self) -> bool:
        return self.pdb or self.break_name is not None or self.step is not None


def run_toy_training(options: Options) -> None:
    session = create_toy_session(parse_overrides(options.overrides))
    if options.has_breakpoint:
        name = options.break_name or (FIRST_TENSOR_NAME if options.pdb else "loss_and_gradients")
        condition = StepCondition(sample_dropout_masks.__code__, options.step) if options.step else None
        runs = [partial(print_training_result, session)]
        _debug_first_hit(runs, name, find_breakpoint(session, name, beam=1), condition)
    elif options.show_name is not None:
        print_tensor(session, options.show_name, find_tensor(session, options.show_name))
    else:
        if options.verbose:
            print_tensor_summaries(session.trace_forward() | session.trace_backward())
        print_training(session)


def run_sentence(options: Options) -> None:
    """Translate `options.text`, print or debug what `options` select, and print the translation last."""
    search = SearchConfig() if options.beam is None else SearchConfig(beam=options.beam)
    model = load(options.model_directory)
    text = DEFAULT_SENTENCE if options.text is None else validate_argument_encoding(options.text)
    traced = model.walk(text, search.beam)
    session = _create_sentence_session(model, traced, options)
    if options.has_breakpoint:
        translation = _debug_sentence(model, session, traced, options=options, beam=search.beam)
    else:
        _print_sentence(model, session, traced, options=options, search=search)
        translation = traced.translation
    print("\nThe model's translation, before the update:" if options.target is not None else "")
    print(sanitize_output(model.tokenizer.decode(translation)))


def _create_sentence_session(model: ReferenceTranslator, traced: TracedTranslation, options: Options) -> DebugSession:
    """Create a session whose labels are `options.target`, or the model's translation if there is no target."""
    labels = traced.translation
    if options.target is not None:
        target = normalize(validate_argument_encoding(options.target))
        require(
            0 < len(target) <= MAX_SENTENCE_CHARACTERS,
            f"--target takes 1 to {MAX_SENTENCE_CHARACTERS} characters, not {len(target)}",
        )
        [labels] = model.tokenizer.encode_target([target])
    overrides = parse_overrides(options.overrides)
    require(not overrides or options.target is not None, "--set requires --train or --target")
    for name in overrides:
        require(name not in [*ModelConfig.get_field_names(), "steps", "seed"], f"only --train can set {name}")
    return DebugSession(
        weights={name: get_by_path(model.params, name) for name in get_weight_specs(model.config)},
        # Without dropout, the training step computes the same activations as inference.
        config=model.config.with_overrides({"dropout": 0.0, "inner_dropout": 0.0}),
        recipe=override_recipe(SINGLE_STEP_RECIPE, overrides),
        batch=make_batch([traced.source], [labels]),
        tokenizer=model.tokenizer,
    )


def _print_sentence(
    model: ReferenceTranslator,
    session: DebugSession,
    traced: TracedTranslation,
    *,
    options: Options,
    search: SearchConfig,
) -> None:
    print_sentence_pair(session)
    tensors = traced.tensors if options.target is None else session.trace_forward()
    if options.show_name is not None:
        print_tensor(session, options.show_name, find_tensor(session, options.show_name))
    elif options.verbose and not options.search:
        print_tensor_summaries(tensors)
    elif options.target is None and not options.search:
        print_cross_attention(session, tensors)
        print_top_predictions(session, tensors)
    if options.search:
        print_search(model, traced.source, search, verbose=options.verbose)
    if options.target is not None and options.show_name is None:
        print_training_step(session, verbose=options.verbose)


def _debug_sentence(
    model: ReferenceTranslator, session: DebugSession, traced: TracedTranslation, *, options: Options, beam: int
) -> list[int]:
    """Stop at the breakpoint that `options` select, and return the translation's token ids after `continue`."""
    name = options.break_name or (FIRST_TENSOR_NAME if options.pdb else "search")
    if options.step and name == FIRST_TENSOR_NAME:
        name = "compute_next_log_probs"  # the encoder runs before step 1, so no step reaches its first tensor
    translation = traced.translation

    def run_search() -> None:
        nonlocal translation
        translation = model.search(traced.source, beam)  # reflects any value that the user changes in pdb

    runs: list[Callable[[], object]]
    if options.search or options.step:
        runs = [run_search]
    elif options.target is not None:
        runs = [session.run_training, run_search]
    elif options.break_name:
        # Try the teacher-forced pass first, because its tensors have all target positions.
        runs = [partial(session.compute_logits, session.weights), run_search, session.run_training]
    else:
        runs = [run_search]
    condition = StepCondition(get_allowed_tokens.__code__, options.step) if options.step else None
    _debug_first_hit(runs, name, find_breakpoint(session, name, beam), condition)
    return translation


def _debug_first_hit(
    runs: Sequence[Callable[[], object]], name: str, location: Breakpoint, condition: StepCondition | None
) -> None:
    """Call `runs` in order until one stops at `location`. Raise `InputError`, which cites `name`, if none does."""
    for run in runs:
        if run_to_breakpoint(location, run, condition):
            return
    if condition is None:
        raise InputError(f"breakpoint {name} was not reached with this model and these options")
    raise InputError(
        f"breakpoint {name} was not reached in step {condition.step}: there are fewer steps, or it is outside the loop"
    )
