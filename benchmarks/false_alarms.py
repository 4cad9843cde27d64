"""How often verification rejects a reference translation: `python -m benchmarks.false_alarms CORPUS...`."""

import sys
from collections.abc import Iterator

from reference.text.glossary import Glossary
from reference.text.layout import parse_line
from reference.text.normalization import normalize
from reference.text.spans import Form, Layout, Span
from reference.text.verification import MaskedSource, VerificationResult
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.read import read_pairs


def verify_reference(source: str, target: str, langs: tuple[str, str]) -> VerificationResult:
    """Verify `target` as if it were a hypothesis. It is not split as `source` is, so the line is one sentence."""
    sentence = tuple(_flatten_layout(parse_line(source, langs, Glossary())))
    return MaskedSource(sentence, langs, {}).verify(normalize(target))


def _flatten_layout(layout: Layout) -> Iterator[str | Span]:
    """Yield every part of `layout` in order. No span gets a placeholder, because the translator saw none."""
    for item in filter(None, layout):
        for part in [item] if isinstance(item, str) else item:
            if isinstance(part, str):
                yield part
            elif part.inner:
                yield part.opening
                yield from _flatten_layout(part.inner)
                yield part.closing
            else:
                yield part._replace(text=normalize(part.text), forms=(Form.SOURCE,), source=part.source or part.text)


def main(corpora: list[str]) -> None:
    for corpus in corpora:
        pairs = list(read_pairs([corpus], ReadOptions()))
        results = [verify_reference(source, target, ReadOptions.langs) for source, target in pairs]
        failure_count = sum(bool(result.lost or result.warnings or result.omission) for result in results)
        print(f"{corpus}: {failure_count:,} of {len(pairs):,} references fail ({failure_count / len(pairs):.1%})")


if __name__ == "__main__":
    main(sys.argv[1:])
