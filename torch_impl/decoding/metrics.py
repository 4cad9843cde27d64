"""Translation quality metrics: BLEU, chrF, the loss, and the recall of amounts and literals."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.base import Metric

from reference.config import SearchConfig
from reference.text.languages import UNSPACED_LANGUAGES, get_base_code
from reference.text.normalization import normalize
from reference.text.recall import compute_amount_recall
from reference.text.translation import FALLBACKS

if TYPE_CHECKING:
    from torch_impl.decoding.translator import Translator

# Rows are processed in chunks, because sacreBLEU needs up to 25 KB per row and the text pipeline up to 7 KB.
SCORING_CHUNK_ROWS = 1000
TRANSLATION_CHUNK_ROWS = 4096

_LITERAL = re.compile("[A-Za-z0-9_]+")
# sacreBLEU's default tokenizer, 13a, splits on spaces, so it gives identical Chinese sentences a BLEU of 0.
_BLEU_TOKENIZERS = dict.fromkeys(UNSPACED_LANGUAGES, "char") | {"zh": "zh"}


def compute_literal_recall(sources: Sequence[str], outputs: Sequence[str], references: Sequence[str]) -> float | None:
    """Return the fraction of the literals in both a source and its reference that are also in its output.

    A literal is a run of ASCII letters, digits and underscores. The result is None if the references copy no literal.
    """
    matched_count = 0
    expected_count = 0
    for source, output, reference in zip(sources, outputs, references, strict=True):
        expected = _count_literals(source) & _count_literals(reference)
        matched_count += (expected & _count_literals(output)).total()
        expected_count += expected.total()
    return matched_count / expected_count if expected_count else None


def _count_literals(text: str) -> Counter[str]:
    return Counter(_LITERAL.findall(normalize(text)))


def score_outputs(pairs: Sequence[Sequence[str]], outputs: Sequence[str], langs: tuple[str, str]) -> dict[str, Any]:
    """Score any system's `outputs` against the raw references in `pairs`. The metrics that need a model are None."""
    sources = [source for source, _ in pairs]
    references = [reference for _, reference in pairs]
    bleu = BLEU(tokenize=_BLEU_TOKENIZERS.get(get_base_code(langs[1]), "13a"))
    chrf = CHRF()
    return {
        "bleu": _compute_corpus_score(bleu, outputs, references),
        "chrf": _compute_corpus_score(chrf, outputs, references),
        "literals_kept": compute_literal_recall(sources, outputs, references),
        "numbers_kept": compute_amount_recall(sources, outputs, references, langs),
        "sentences": len(sources),
        "signatures": {"bleu": str(bleu.get_signature()), "chrf": str(chrf.get_signature())},
        "loss": None,
        "reached_limit": None,
        "warnings": None,
        "fallbacks": None,
    }


def _compute_corpus_score(metric: Metric, outputs: Sequence[str], references: Sequence[str]) -> float:
    """Compute `metric.corpus_score` from the summed n-gram counts of chunks, which gives exactly the same value.

    sacreBLEU has no public interface for chrF's sufficient statistics, so this calls the two halves of that method.
    """
    chunk_statistics = []
    for start in range(0, len(outputs), SCORING_CHUNK_ROWS):
        chunk = slice(start, start + SCORING_CHUNK_ROWS)
        row_statistics = metric._extract_corpus_statistics(outputs[chunk], [references[chunk]])
        chunk_statistics.append(np.sum(row_statistics, axis=0).tolist())
    return metric._aggregate_and_compute(chunk_statistics).score


def evaluate_translator(
    translator: "Translator", pairs: Sequence[Sequence[str]], beam: int, *, keep_literals: bool = True
) -> tuple[dict[str, Any], list[str]]:
    """Translate the sources in `pairs`, and return the metrics and the translations."""
    loss = _compute_loss(translator, pairs)
    search = SearchConfig(beam=beam, keep_literals=keep_literals)
    outputs = []
    reached_limit_count = 0
    warning_count = 0
    fallback_counts: Counter[str] = Counter()
    for chunk in batched(pairs, TRANSLATION_CHUNK_ROWS):
        for translation, *_ in translator.search([source for source, _ in chunk], search):
            outputs.append(translation.text)
            reached_limit_count += translation.reached_limit
            warning_count += bool(translation.warnings)
            fallback_counts.update(set(translation.fallbacks))
    model_scores = {
        "loss": loss,
        "reached_limit": reached_limit_count,
        "warnings": warning_count,
        "fallbacks": {name: fallback_counts[name] for name in FALLBACKS},
    }
    return score_outputs(pairs, outputs, translator.langs) | model_scores, outputs


def _compute_loss(translator: "Translator", pairs: Sequence[Sequence[str]]) -> float:
    """Return the negative log-likelihood per token of the references in `pairs`."""
    results = translator.compute_log_probs([source for source, _ in pairs], [reference for _, reference in pairs])
    return -sum(result.log_prob for result in results) / sum(result.target_length for result in results)
