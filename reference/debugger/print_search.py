"""Print each step of beam search for `--search`, from a snapshot of the locals of `beam_search`."""

from types import FrameType
from typing import Any

from reference.config import END, SearchConfig
from reference.debugger.labels import Vocabulary, format_tokens
from reference.debugger.tables import print_paragraph, print_tokens
from reference.runtime.translator import ReferenceTranslator
from reference.search import beam_search, get_allowed_tokens
from reference.trace import install_profile_hook

MAX_PRUNED_SHOWN = 2

type StepLocals = dict[str, Any]


def print_search(model: ReferenceTranslator, source: list[int], search: SearchConfig, *, verbose: bool) -> None:
    """Run beam search on `source`, and print every step. With `verbose`, list all pruned candidates."""
    print_paragraph(
        f"Each step extends every live hypothesis by its top {search.beam} tokens, and keeps the top {search.beam} "
        "candidates by cumulative log-probability (the number shown). A hypothesis that ends with </s> is finished, "
        "and its score is that number divided by the length penalty."
    )
    steps = _record_steps(model, source, search)
    for step_number, step in enumerate(steps, start=1):
        print(f"\nStep {step_number}")
        _print_step(model.tokenizer, step, verbose=verbose)
    print_paragraph(_format_stop_reason(steps[-1]))


def _record_steps(model: ReferenceTranslator, source: list[int], search: SearchConfig) -> list[StepLocals]:
    """Run `beam_search`, and return a copy of its locals at the end of each step."""
    steps = []

    def on_profile_event(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code is get_allowed_tokens.__code__:  # the next step is starting
            search_frame = frame.f_back
        elif event == "return" and frame.f_code is beam_search.__code__:
            search_frame = frame
        else:
            return
        if search_frame and "score_upper_bound" in search_frame.f_locals:  # unbound before the end of step 1
            steps.append(dict(search_frame.f_locals))

    with install_profile_hook(on_profile_event):
        beam_search(model.params, model.config, source, banned_V=model.tokenizer.banned(), search=search)
    return steps


def _print_step(tokenizer: Vocabulary, step: StepLocals, *, verbose: bool) -> None:
    for log_prob, ids in step["top_candidates"]:
        status = "live"
        tokens = format_tokens(tokenizer, ids)
        if ids[-1] == END:
            status = "finished"
            annotation = f" score {log_prob / step['penalty']:.3f}"
            if ids == step["finished"][0].ids:
                annotation += ", the best so far"
            tokens.append(annotation)
        _print_candidate(status, log_prob, tokens)

    pruned = [candidate for candidate in step["candidates"] if candidate not in step["top_candidates"]]
    pruned.sort(reverse=True)
    shown_count = len(pruned) if verbose else MAX_PRUNED_SHOWN
    for log_prob, ids in pruned[:shown_count]:
        _print_candidate("pruned", log_prob, format_tokens(tokenizer, ids))
    if len(pruned) > shown_count:
        print(f"  pruned   {len(pruned) - shown_count} more")


def _print_candidate(status: str, log_prob: float, tokens: list[str]) -> None:
    print_tokens(f"  {status:8} {log_prob:8.3f} ", tokens)


def _format_stop_reason(last_step: StepLocals) -> str:
    summary = f"The best finished hypothesis scores {last_step['finished'][0].score:.3f}."
    if last_step["length"] == last_step["length_limit"]:
        return f"Search stopped at the limit of {last_step['length']} tokens, where only </s> is allowed. {summary}"
    if not last_step["live"]:
        return f"Search stopped because no hypothesis is live. {summary}"
    return (
        f"Search stopped because no live hypothesis can score higher. {summary} A cumulative log-probability can only "
        "decrease, so even with the maximum length penalty, the best live hypothesis could score at most "
        f"{last_step['score_upper_bound']:.3f}."
    )
