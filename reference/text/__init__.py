"""Text handling that both twins share, around either one's search. Start at pipeline.py.

Parse a line: layout.py. It masks known markup (markup), then all else that is not prose (prose, syntax, nesting), and
    finds phrases, pairs, sentences, glossary terms and literals.
Verify a hypothesis: verification.py, with omissions and consistency (amounts, numerals, units, bounds, dates).
Fall back: fallbacks.py, with splitting.
"""
