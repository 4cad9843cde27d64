"""The definition of prose: words, numbers and sentence punctuation. Everything else in a line is syntax."""

import functools
import re

from reference.text.languages import (
    HAN_SCRIPT_LANGUAGES,
    LATIN_LETTERS,
    get_base_code,
    get_script_pattern,
    uses_latin_script,
)
from reference.text.masks import BOUNDARY, CLOSING, MASK, NOUN, OPENING
from reference.text.normalization import normalize

_NUMBER = (
    r"(?:[A-Z]{0,2}[$＄¥￥€£￡₩₹] ?)?"
    r"(?!0[0-9]{2}|[0-9]{16}|[0-9]{2,4}-[0-9]{4}(?<![12][089][0-9][0-9]))"  # not a code or a telephone number
    r"(?:[0-9]{1,2}:[0-9]{2}|[0-9]++(?:[.,][0-9]{3}(?![0-9]))*(?:[.,][0-9]+(?<!,[0-9]{3}))?)"
    r"(?: ?(?:[%％‰℃℉€]|°[CF]?|[μµ][a-z]|k?m/[hs]|[A-Za-z]+[²³])|[A-Za-z]++[23]?)?"
)
_QUANTITY = f"[-−±]?{_NUMBER}(?: ?[-–~〜～] ?{_NUMBER}|(?: ?× ?{_NUMBER}){{1,2}})?"  # also a range, or dimensions
_LATIN_WORD = (
    rf"(?:[A-Za-z]\.){{2,}}|[0-9]*[{LATIN_LETTERS}][{LATIN_LETTERS}0-9]*+(?:['’-][{LATIN_LETTERS}0-9]++)*+(?:(?<=[0-9])%)?"
    rf"|[0-9]+-[{LATIN_LETTERS}]++"
)
_TOKEN_END = rf"(?![\w{MASK}(]|[-.,:][\w{NOUN}])"

# Characters that only follow a letter, or that `normalize` turns into letters.
_HAN_MODIFIERS = "ー〆ゝゞ゛゜\u3099\u309aｰﾞﾟ\xad\u200b-\u200d\u2060\ufe00-\ufe0f\U000e0100-\U000e01ef"
_HAN_VARIANTS = "〇\u2e80-\u2fd5\u3220-\u3243\u32ff-\u3357\u337b-\u337f"
_HAN_PUNCTUATION = "。、「」『』（）“”‘’｡､｢｣"
_SPACED_PUNCTUATION = "\"'()«»„“”‘’‚¿¡…—–.,;:!?。、，！？「」『』（）"
_COMBINING_MARKS = "\u0300-\u036f\xad"
# For a language whose script is unknown. The range has the vowel signs and punctuation of alphabets and abugidas.
_NON_LATIN_LETTER = r"[^\W\d\0-\u024f\u1e00-\u1eff]|[\u0370-\u1dff]"


class Prose:
    """Patterns for the prose of one language."""

    def __init__(self, language: str) -> None:
        self.code = get_base_code(language)
        script = get_script_pattern(language)
        self.is_han = self.code in HAN_SCRIPT_LANGUAGES and script is not None
        if script is None:
            words = f"{_NON_LATIN_LETTER}|{_get_latin_word_pattern()}"
        elif self.is_han:
            words = _get_han_word_pattern(script.pattern, self.code)
        elif uses_latin_script(language):
            words = _get_latin_word_pattern()
        else:
            words = f"{script.pattern}[{_COMBINING_MARKS}\u200c\u200d]*+"
        # Group 1 is a stretch between words of the source script. It is prose only if `is_prose` accepts it.
        self.scanner = re.compile(f"(?:{words})++|((?:(?!{words})[^{OPENING}{CLOSING}{BOUNDARY}])++)")

    def is_prose(self, stretch: str) -> bool:
        """Return whether `stretch` has only Latin words, numbers, noun masks and sentence punctuation."""
        if stretch == " ":
            return True
        normalized = normalize(f"あ{stretch}あ")[1:-1]  # the padding keeps the spaces at the edges
        return bool(self._tokens.fullmatch(normalized))

    @functools.cached_property
    def _tokens(self) -> re.Pattern[str]:
        if self.is_han:
            punctuation = rf"[ ，．！？：；・…‥—―()]|(?:[.!?]+|,(?= ))(?![\w{NOUN}])|[-~〜～](?=[0-9])"
        else:
            punctuation = rf"[ {_SPACED_PUNCTUATION}](?<![.,;:!?](?=[\w{NOUN}]))(?<![,;:][,;:])|^-|-$|(?<= )-(?= )"
        return re.compile(f"(?:(?:{_QUANTITY}|{_LATIN_WORD}|[{NOUN}]){_TOKEN_END}|{punctuation})*+")


def _get_han_word_pattern(letter: str, code: str) -> str:
    """Return the pattern for one character of Japanese or Chinese, given the pattern for one `letter`."""
    alternatives = [
        f"(?:{letter}|[{_HAN_VARIANTS}])[{_HAN_MODIFIERS}]*+",
        f"[{_HAN_PUNCTUATION}]",
        "(?<=[一二三四五六七八九])[○◯]++(?=[一二三四五六七八九年])",  # a circle that is typed for 〇
    ]
    if code == "ja":
        alternatives.append("(?<=[ぁ-ー])[〜～]++(?=[ぁ-ー])")  # a long vowel
        alternatives.append(r"(?<=[はがでにてしもとらばく]),(?![\0-~])|(?<=[すたいる])(?::$|;(?= ))")  # after a clause
    else:
        alternatives.append(r"[《》]|(?<=[^\W\0-~０-ｚ]|[》”）]),(?![\0-~])")
    return "|".join(alternatives)


def _get_latin_word_pattern() -> str:
    """Return the pattern for a Latin word. Syntax has Latin letters too, so a word must be delimited on both sides."""
    letter = f"[{LATIN_LETTERS}]"
    start = rf"""(?:(?<![^\s"«„“‘¿¡—–…{MASK}])|(?<=[('])(?<![^\s"{MASK}].))(?<![{NOUN}])"""
    end = rf"""(?=[.,;:!?…'’)]{{0,6}}+(?:[\s"»“”—–}}{MASK}]|$))(?![{NOUN}])"""
    return rf"{start}{letter}(?:{letter}|[{_COMBINING_MARKS}]|['’-](?={letter}))*+{end}"


@functools.cache
def get_prose(language: str) -> Prose:
    return Prose(language)
