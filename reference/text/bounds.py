"""The bound of an amount: whether it is a minimum or a maximum, as in 18歳未満 or "at least 3"."""

import re
from enum import Enum, auto

from reference.text.languages import HAN_SCRIPT_LANGUAGES, get_base_code, is_traditional
from reference.text.patterns import compile_lazily


class Bound(Enum):
    LESS_THAN = auto()
    AT_MOST = auto()
    UNTIL = auto()
    ENDPOINT = auto()  # the value that a change reaches, as in 5度まで下がる
    MORE_THAN = auto()
    AT_LEAST = auto()
    SINCE = auto()

    @property
    def is_upper(self) -> bool:
        return self in (Bound.LESS_THAN, Bound.AT_MOST, Bound.UNTIL, Bound.ENDPOINT)


_UP_TO_QUANTITY = "(?<=[回個人名件枚本円字台冊つ度杯錠ァ-ーA-Za-z%℃])まで"
# まで states a limit before a copula, a particle, or a predicate of possibility. Before other verbs it is an endpoint.
_LIMIT_PREDICATE = "[のはとだ。、]|です|なら|しか|$|[^。、]{0,8}(?:でき|可能|無料|[えけせべ](?:る|ます))"
# Japanese and Chinese words that follow the amount and its counter.
_SUFFIXES = {
    Bound.LESS_THAN: "未満|に満たな|足らず|を下回",
    Bound.AT_MOST: f"以下|以内|以內|{_UP_TO_QUANTITY}(?={_LIMIT_PREDICATE})",
    Bound.UNTIL: "以前|まで(?=に)",
    Bound.ENDPOINT: _UP_TO_QUANTITY,
    Bound.MORE_THAN: "(?<![反赶])超(?![過过出越])|を[超越]え(?!な|ず|ません)",
    Bound.AT_LEAST: "以上",
    Bound.SINCE: "以降|以後",
}
_SUFFIX = compile_lazily(
    f" ?(?:[^\\W0-9ぁ-ゖ]|つ|か(?=[月国所])){{0,5}}? ?(?:{'|'.join(map('({})'.format, _SUFFIXES.values()))})"
)
_PREFIXES = {
    Bound.LESS_THAN: "不到|不足|未[满滿]|不[满滿]|(?<!不)[少低小][于於]|(?<!no )(?:less|fewer) than|under",
    Bound.AT_MOST: "最[大多長]で?|至多|不超[过過]|at most|up to|no more than",
    Bound.MORE_THAN: "(?<![不能得])超[过過]|(?<!no )more than",
    Bound.AT_LEAST: "少なくとも|最低(?:でも)?|至少|最少|at least",
}
_PREFIX = compile_lazily(f"(?<![A-Za-z])(?:{'|'.join(map('({})'.format, _PREFIXES.values()))}) ?$", re.IGNORECASE)
_MAX_PREFIX_LENGTH = 14

# Each pattern matches the text around a translated amount, in which \0 replaces the amount, if that text expresses
# the bound's direction. The keys are `Bound.is_upper`.
_DIRECTION_PATTERNS = {
    "zh": {
        True: "([不未][满滿到足及]|[少低小短早][于於]|[不没沒未].{0,3}[超多大高晚]"
        "|[最至][多大长長高迟晚]|[高多长長][达達]|[到至<≤]).*\0"
        "|\0.*([以之]下|[内內前止]|[或及]更[少低小早旧])|限",
        False: "(超|[逾过過自从從>≥]|(?<![未不])[满滿]|[至最][少低小短]|[大高长晚多][于於]|不[少低小早下止]|突破).*\0"
        "|\0.*([以之]上|[多余餘起后後]|[或及]更[高大新长晚多]|以[来來]|[开開]始)|下限",
    },
    "ja": {
        True: "未満|以[下内前]|まで|満たな|足らず|下回|最[大多長高]|上限|[超越]えな|より[少小低]",
        False: "以[上降後来]|[超越余]|上回|少なくとも|最[低小少]|から|より[多大高]",
    },
    "en": {
        True: r"(?i)\b(under|below|less|fewer|within|most|max\w*|up to|by|before|until|earlier|younger|not?)\b",
        False: r"(?i)\b(over|above|more|least|min\w*|exceed\w*|after|since|from|later|older|greater|higher)\b|\+",
    },
}
# The text that is written before an amount whose bound the model omitted.
_TARGET_PREFIXES = {
    Bound.LESS_THAN: {"zh": "不满", "zh_Hant": "不滿", "en": "less than ", "": "<"},
    Bound.AT_MOST: {"zh": "最多", "zh_Hant": "最多", "en": "at most ", "ja": "最大", "": "≤"},
    Bound.UNTIL: {"zh": "最晚", "zh_Hant": "最晚", "en": "no later than ", "": "≤"},
    Bound.ENDPOINT: {"zh": "到", "zh_Hant": "到", "en": "to ", "": ""},
    Bound.MORE_THAN: {"zh": "超过", "zh_Hant": "超過", "en": "more than ", "": ">"},
    Bound.AT_LEAST: {"zh": "至少", "zh_Hant": "至少", "en": "at least ", "ja": "少なくとも", "": "≥"},
    Bound.SINCE: {"zh": "最早", "zh_Hant": "最早", "en": "no earlier than ", "": "≥"},
}


def find_bound(text: str, start: int, end: int, language: str) -> Bound | None:
    """Return the bound that is stated directly before or after the amount `text[start:end]`."""
    if suffix_bound := _find_suffix_bound(text, end, language):
        return suffix_bound
    prefix = _PREFIX.search(text, max(0, start - _MAX_PREFIX_LENGTH), start)
    return list(_PREFIXES)[prefix.lastindex - 1] if prefix and prefix.lastindex else None


def _find_suffix_bound(text: str, end: int, language: str) -> Bound | None:
    suffix = _SUFFIX.match(text, end) if get_base_code(language) in HAN_SCRIPT_LANGUAGES else None
    return list(_SUFFIXES)[suffix.lastindex - 1] if suffix and suffix.lastindex else None


def is_bound_contradicted(bound: Bound, translation: str, start: int, end: int, language: str) -> bool:
    """Return whether the amount `translation[start:end]` has a bound that contradicts `bound`: 以上 for 未満."""
    actual = find_bound(translation, start, end, language)
    if bound is Bound.AT_MOST and actual is Bound.LESS_THAN:  # 20名以内 allows 20, and 不到20人 does not
        return True
    return actual is not None and actual.is_upper != bound.is_upper


def is_bound_expressed(bound: Bound, context: str, language: str) -> bool:
    """Return whether `context`, the text around a translated amount, has a word for the direction of `bound`.

    This is True for a language whose words for bounds are not listed.
    """
    patterns = _DIRECTION_PATTERNS.get(get_base_code(language))
    return patterns is None or bool(re.search(patterns[bound.is_upper], context))


def format_bound(bound: Bound, language: str) -> str:
    """Return the text that states `bound` before an amount in `language`."""
    prefixes = _TARGET_PREFIXES[bound]
    return prefixes.get("zh_Hant" if is_traditional(language) else get_base_code(language), prefixes[""])
