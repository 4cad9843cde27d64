"""The `evaluate` command."""

import json
import os
from pathlib import Path
from typing import Any

import click

from reference.errors import require
from reference.runtime.atomic import write_bytes
from reference.runtime.paths import expand_user_path
from torch_impl.cli import options
from torch_impl.cli.options import path_option
from torch_impl.corpus.options import ReadOptions


@click.command(epilog=options.CORPUS_HELP)
@options.corpora
@options.model
@options.beam
@path_option("--save", metavar="FILE", help="Write the translations to this new file.")
@path_option(
    "--hypotheses", metavar="FILE", help="Score the translations in this file, one per line, instead of a model's."
)
@options.as_json
@options.device
@options.precision
@options.langs(help="The language codes. Default: the model's.")
@options.columns
@options.encoding
@options.trust_corpus
def evaluate(
    corpora: tuple[str, ...],
    model: Path | None,
    beam: int,
    save: Path | None,
    hypotheses: Path | None,
    as_json: bool,
    device: str | None,
    precision: str,
    langs: tuple[str, str] | None,
    columns: tuple[str, str] | None,
    encoding: str,
    trust_corpus: bool,
) -> None:
    """Score a model on every row of a corpus, with BLEU and chrF."""
    from reference.runtime.model_folder import load_model
    from torch_impl.corpus.read import read_pairs
    from torch_impl.decoding.metrics import evaluate_translator, score_outputs

    require(not (save and hypotheses), "pass --save or --hypotheses, not both: --hypotheses produces no translations")
    if save:
        save = expand_user_path(save)
        require(not os.path.lexists(save), f"{save} exists: choose a new --save, or remove it")
        require(save.parent.is_dir(), f"cannot write --save {save}: there is no directory {save.parent}")
    loaded_model = load_model(model)
    read_options = ReadOptions(langs or loaded_model.langs, columns, encoding, trust_corpus=trust_corpus)
    pairs = list(read_pairs(corpora, read_options))
    if hypotheses:
        outputs = _read_hypotheses(hypotheses, len(pairs), encoding)
        scores = score_outputs(pairs, outputs, read_options.langs)
    else:
        from torch_impl.decoding.translator import Translator
        from torch_impl.devices.host import configure_allocator

        configure_allocator()
        translator = Translator(loaded_model, device, precision)
        scores, outputs = evaluate_translator(translator, pairs, beam)
        if save:
            _write_hypotheses(save, outputs)
    print(json.dumps(scores) if as_json else format_scores(scores))


def _write_hypotheses(path: Path, outputs: list[str]) -> None:
    """Write one line for each of `outputs`. A line break inside an output becomes a space, which scores the same."""
    lines = [" ".join(output.splitlines()) + "\n" for output in outputs]
    write_bytes(path, "".join(lines).encode())


def _read_hypotheses(path: Path, row_count: int, encoding: str) -> list[str]:
    """Return the first `row_count` lines of `path`. Any further lines must be blank."""
    from torch_impl.corpus.files import CorpusFile

    lines = list(CorpusFile(expand_user_path(path), encoding).read_lines())
    has_extra_text = any(line.strip() for line in lines[row_count:])
    require(
        len(lines) >= row_count and not has_extra_text,
        f"{path} has {len(lines):,} lines and the corpus has {row_count:,} rows: --hypotheses needs one line per row",
    )
    return lines[:row_count]


def format_scores(scores: dict[str, Any]) -> str:
    """Format the result of `score_outputs` or `evaluate_translator`, omitting the metrics that are None."""
    lines = [
        f"chrF  {scores['chrf']:6.2f}  {scores['signatures']['chrf']}",
        f"BLEU  {scores['bleu']:6.2f}  {scores['signatures']['bleu']}",
    ]
    if scores["loss"] is not None:
        lines.append(f"loss  {scores['loss']:6.3f}  per token, over {scores['sentences']:,} sentences")
    if scores["numbers_kept"] is not None:
        lines.append(f"kept  {scores['numbers_kept']:6.1%}  of the amounts in both source and reference, by value")
    if scores["literals_kept"] is not None:
        lines.append(f"kept  {scores['literals_kept']:6.1%}  of the digits and Latin words in both, verbatim")
    if scores["fallbacks"]:
        fallback_counts = ", ".join(f"{name} {count:,}" for name, count in scores["fallbacks"].items())
        lines.append(f"fallbacks: {fallback_counts}; rows with a warning: {scores['warnings']:,}")
    if scores["reached_limit"]:
        lines.append(f"{scores['reached_limit']:,} of the translations reached the length limit")
    return "\n".join(lines)
