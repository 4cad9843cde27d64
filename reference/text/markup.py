"""Recognizers for common markup. They run before syntax.py, which protects whatever they do not match.

A recognizer grants freedom (a placeholder may move, and a tag moves with its text), or marks words as part of the
syntax around them (the name in `{ユーザー名}`).
"""

import functools
import re

from reference.text.masks import BOUNDARY, CLOSING, MASK, NOUN, OPAQUE, OPENING, MaskTable
from reference.text.patterns import compile_lazily
from reference.text.placeholders import PRINTF_PATTERN
from reference.text.spans import Constraint, Form, Span

_URL_CHARACTER = r"(?:[!#-&*-;=?-Z^_a-z~]|\([!-'*-~]*\))"
# A URL may contain Japanese, but the sentence often continues after it without a space.
_URL_WORD = r"(?<=[/=#_])(?:[^\W\0-~を]++(?=[ /_)>]|\.[a-z]|$)|[^\W\0-~ぁ-ゖ]++(?![。，]))"
_FILE_NAME = r"(?:[\w-]{0,40}(?:\.[A-Za-z0-9]+)+|(?:[^\Wぁ-ゖ]|-)*)"
_BLOCK_TAGS = "blockquote|br|button|d[dlt]|div|h[1-6r]|label|li|[ou]l|option|p|summary|t[dhr]|title"
_ATTRIBUTES = r"""(?:[\s=](?:"[^"<]*+"|[^<>])*+)?"""
_PATTERNS = {  # if two match at the same index, the earlier one applies
    "ruby": [
        r"<ruby\b[^<>]*>(?=(?:[^<>]|</?r[bp]>)*+<rt)(?:[^<>]|</?r[bp]>|<rt\b[^<>]*>(?:[^<>]*+</rt>|[ぁ-ー]++(?=<)))*+</ruby>",
        r"｜[^\s｜《]{1,20}《[ぁ-ー]+》",
    ],
    "boundary": [
        r"\t|\r?\n|\r\Z|\\[nrt](?:(?![a-z])|(?=https?:))|\\N(?!\[[0-9])",
        rf"(?i:</?(?:{_BLOCK_TAGS}){_ATTRIBUTES}/?>)|<!--(?:(?!<!--).)*?-->",
        r"<(?P<raw>script|style|pre)\b(?:(?!<(?P=raw)).)*?</(?P=raw)>",
        # The key of a JSON, YAML, INI or PO entry.
        r"""(?<![^\s{,\[])(?P<quote>["'])[^"'\\]{1,80}+(?P=quote) ?(?::|=>?) ?""",
        r"""^ *+(?:[a-z_][A-Za-z0-9_.-]*+: |[A-Za-z_][A-Za-z0-9_.-]++ *=(?!=| ?[0-9]+ ?[にをの]) *|msg[!-~]+ (?="))""",
        "^ *+[a-z] = (?=[ -~]*+$)",
    ],
    "code": [
        "(?<!`)(?P<ticks>`{1,3}+)(?:[^`]++|(?!(?P=ticks))`)++(?P=ticks)",
        r"<(?P<code_tag>code|kbd|samp|tt|var)\b(?:(?!<(?P=code_tag)).)*?</(?P=code_tag)>",
        r"\$(?=[A-Za-z\\])[ -#%-~]{0,200}[!-#%-~]\$(?![0-9A-Za-z{])",
        r"\\(?:[a-z]*ref|label|cite[a-z]*|input|include[a-z]*)\{[^{}]*+\}|(?<=\[\[)[^\[\]|]{1,80}+(?=\]\]|\|)",
    ],
    "address": [
        rf"(?:(?<![A-Za-z0-9])|(?=https?:))(?:[A-Za-z][A-Za-z0-9]{{1,15}}://|www\.)(?:{_URL_CHARACTER}|{_URL_WORD})+(?<![.,:;!?*])",
        rf"(?:(?<![A-Za-z])[A-Za-z]:|(?<=\\n)[A-Z]:|\\(?=\\\w+\\))\\(?:[\w .()$-]{{1,40}}+\\)*+{_FILE_NAME}",
        rf"(?<![!#-&)-<>-~])[~.]{{0,2}}/[A-Za-z0-9_.-]++(?:/[\w.-]{{1,40}}+(?=/))*/{_FILE_NAME}",
    ],
    "tag": [
        rf"</?(?:[A-Za-z][A-Za-z0-9:_.-]*+|[0-9]{{1,2}}){_ATTRIBUTES}/?>",
        r"\[/?[A-Za-z][A-Za-z0-9_]*+(?:(?: [ -<>-Z^-~]*+)?=[^\[\]]*+)?\](?!\()",
        r"\{/[a-z]+\}|\{[a-z]+=[^{}]*+\}|\{(?:[bisuwp]|nw|fast|rb|rt)\}|^@[a-z_]+ [ -<>-~]*+=.*",
    ],
    "link": [r"!?\[(?=[^\[\]]*+\]\()"],
    "link_target": [r"""\]\((?:[^()\s]|\([^()\s]*\))*+(?: "[^"]*")?\)"""],
    "style": [r"\{\\(?![a-z]+ [^\0-~])[^{}]*+\}|(?:\x1b|\\e|\\033|\\x1b)\[[0-9;]*m|\\[Cc]\[[0-9]+\]"],
    "command": [r"\\[A-Za-z]{2,}+\*?(?:\[[ -Z^-~]*+\]|\{[ -z]*+\}(?=\{))*+\{(?![!-z]*+\})"],
    "placeholder": [
        r"\{%[^{}]*%\}|<%[^<>]*%>|\{\{[^{}]{0,80}+\}\}|[$#%]?\{[\w.$\[\]]{0,80}+(?:[:!,][ -z]*+)?\}",
        rf"%%|(?<![0-9])(?:%[^\Wa-z0-9ぁ-ゖ][^\Wぁ-ゖ]{{1,30}}+%|{PRINTF_PATTERN}|%[0-9]{{1,2}})|(?<=[0-9])%[sd](?![a-z])",
        r"\$[1-9](?![0-9万億]|[.,][0-9]| [a-z]*illion)|(?<![$@A-Za-z0-9])[$@][^\W\0-~ぁ-ゖ]{1,12}+",
        r"&#?[A-Za-z0-9]{2,30};|\\[A-Z]\[[0-9]+\]",
    ],
    "emphasis": [
        r"(?<![*A-Za-z0-9])\*{1,3}+(?=[^\s.])|(?<=[^\s*])\*{1,3}+(?![A-Za-z0-9])|~~",
        r"(?<![!-~])(?:__|==|'{2,3})(?=[^\W\0-~])|(?<=[^\W\0-~])(?:__|==|'{2,3})(?![!-~])",
    ],
}
_MAY_HAVE_MARKUP = compile_lazily(r"""[<\[\]{\\`$%&*~_@|="':\t\r\n\x1b｜]|/[A-Za-z]|www\.""")
_RUBY_ANNOTATION = r"<(r[tp])\b[^<>]*>[^<>]*(?:</\1>)?|</?r[a-z]+\b[^<>]*>|^｜|《[ぁ-ー]+》$"
_ICU_HEADER = r"\{ *\w+, *(?:plural|select|selectordinal), *(?:offset: ?[0-9]+ *)?"
_ICU_SYNTAX = rf"(?:{_ICU_HEADER}|\}} *)=?\w+ *\{{|(?<![&A-Za-z0-9])#(?![A-Za-z0-9])"
_POSITIONAL_ARGUMENT = compile_lazily(r"%(?![0-9]+\$|\(|\w+%|%).*[A-Za-z@]|\{(?:[:!][^{}]*)?\}")
_INTEGER_ARGUMENT = compile_lazily(r"%(?:\(\w+\))?[0-9$]*l*[diu]")
_STYLE_RESET = compile_lazily(r"(?<![0-9])0[\]}m]$|\[m$|\\r\}$")


def mask_markup(line: str, masks: MaskTable) -> str:
    """Mask the markup in `line`, which is not yet normalized, and remove readings that are marked as ruby."""
    if not line.isprintable():  # characters that would be mistaken for masks
        line = re.sub(f"[{MASK}]", lambda match: masks.add(OPAQUE, match[0]), line)
    if not _MAY_HAVE_MARKUP.search(line):
        return line
    if "{" in line and re.search(_ICU_HEADER, line):
        line = re.sub(_ICU_SYNTAX, lambda match: _mask_icu_syntax(match[0], masks), line)
    closed_tags = set(re.findall(r"[<\[{]/([\w:.-]+)", line.lower()))
    open_emphasis: set[str] = set()

    def mask_match(match: re.Match[str]) -> str:
        kind, source = match.lastgroup, masks.unmask(match[0])
        if kind == "ruby":
            return re.sub(_RUBY_ANNOTATION, "", match[0])
        if kind == "boundary":
            return masks.add(BOUNDARY, source)
        if kind in ("code", "address", "placeholder"):
            constraint = Constraint.IN_ORDER if _POSITIONAL_ARGUMENT.fullmatch(source) else Constraint.ONCE
            forms = (Form.NUMBER, Form.NOUN) if _INTEGER_ARGUMENT.fullmatch(source) else (Form.NOUN,)
            return masks.add(NOUN, source, Span(source, constraint, forms, is_address=kind == "address"))
        if kind == "tag" and (name := re.split(r"[\s=>\]}]", source[1:].lstrip("/"))[0].lower()) in closed_tags:
            is_closing = source[1] == "/"
        elif kind == "style":
            name, is_closing = source[:2], bool(_STYLE_RESET.search(source))
        elif kind in ("link", "link_target"):
            name, is_closing = "link", kind == "link_target"
        elif kind == "emphasis" and (source in open_emphasis or line.find(source, match.end()) >= 0):
            name, is_closing = source, source in open_emphasis
            open_emphasis.symmetric_difference_update([source])
        else:
            return masks.add(OPAQUE, source)
        return masks.add(CLOSING if is_closing else OPENING, source, Span(source, Constraint.ONCE), name)

    return _compile_recognizers().sub(mask_match, line)


def _mask_icu_syntax(source: str, masks: MaskTable) -> str:
    """Mask a selector of an ICU plural or select message, or the # that stands for its count."""
    if source == "#":
        return masks.add(NOUN, source, Span(source, forms=(Form.NUMBER, Form.NOUN)))
    return masks.add(OPAQUE, masks.unmask(source))


@functools.cache
def _compile_recognizers() -> re.Pattern[str]:
    return re.compile("|".join(f"(?P<{kind}>{'|'.join(patterns)})" for kind, patterns in _PATTERNS.items()))
