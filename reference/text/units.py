"""Units of measurement and currencies: matching their names, and writing them in another language.

A unit is identified by its CLDR identifier (`mass-kilogram`) or ISO 4217 code (`JPY`). A name maps to a set of these,
because "peso" or キロ may denote several.
"""

import functools
import os
import re
from collections import defaultdict
from typing import NamedTuple

from reference.text.cldr import REGION_PREFIX, SYMBOL_TABLE, WEEKDAY_PREFIX, load_table
from reference.text.languages import UNSPACED_LANGUAGES, get_base_code, is_traditional
from reference.text.patterns import compile_lazily

PERCENT = "concentr-percent"
MAX_NAME_LENGTH = 32

# Common names that CLDR lacks, by table. A name that CLDR also has gains the units that are listed here.
# A space separates names, and a no-break space is a space within one.
_EXTRA_NAMES = {
    SYMBOL_TABLE: {
        PERCENT: "％",
        "JPY": "￥",
        "USD": "＄ US$",
        "GBP": "￡",
        "CNY": "RMB",
        "temperature-celsius": "℃",
        "area-square-meter": "m2",
        "area-square-kilometer": "km2",
        "volume-cubic-meter": "m3",
        "volume-milliliter": "cc",
    },
    "ja": {
        "JPY": "円",
        "USD": "ドル アメリカドル USドル",
        "AUD": "豪ドル 豪州ドル",
        "CAD": "加ドル",
        "NZD": "NZドル",
        "TWD": "台湾ドル 台湾元 ニュー台湾ドル",
        "CNY": "元 人民元 中国元",
        "KRW": "ウォン",
        "GBP": "ポンド 英ポンド イギリスポンド",
        "length-kilometer": "キロ",
        "mass-kilogram": "キロ",
        "length-centimeter": "センチ",
        "length-millimeter": "ミリ",
        "mass-milligram": "ミリ",
        "volume-milliliter": "ミリ",
        "area-square-meter": "平米",
        "area-square-kilometer": "平方キロ",
        "volume-cubic-meter": "立米",
        "volume-liter": "リッター",
    },
    "zh": {
        PERCENT: "个百分点",
        "JPY": "日圆 日币",
        "USD": "美金",
        "AUD": "澳元 澳币",
        "CAD": "加元 加币",
        "NZD": "纽元",
        "TWD": "台币 元新台币",
        "HKD": "港币",
        "KRW": "韩币",
        "CNY": "元 块钱 元人民币 ¥ ￥",
        "length-kilometer": "千米",
        "length-centimeter": "公分",
        "length-meter": "公尺",
        "area-square-kilometer": "平方千米",
        "area-square-meter": "平米",
        "mass-kilogram": "公斤",
        "mass-gram": "公克",
        "mass-tonne": "吨",
        "volume-liter": "公升",
        "energy-kilocalorie": "大卡",
        "electric-volt": "伏",
    },
    "zh_Hant": {"JPY": "日元 日幣", "USD": "美金", "CNY": "元", "length-centimeter": "厘米", "mass-gram": "公克"},
    "en": {
        PERCENT: "per\xa0cent",
        "USD": "dollar dollars",
        "GBP": "pound pounds",
        "length-kilometer": "kilometre kilometres",
        "length-meter": "metre metres",
        "length-centimeter": "centimetre centimetres",
        "length-millimeter": "millimetre millimetres",
        "volume-liter": "litre litres",
        "mass-tonne": "ton tons tonne tonnes",
    },
}
# A short currency name denotes every currency whose CLDR name contains it.
_SHORT_CURRENCY_NAMES = {
    "ja": "ペソ ルピー ルピア フラン クローネ クローナ バーツ ルーブル リラ ドン レアル リンギット ディナール",
    "zh": "比索 卢比 法郎 克朗 卢布 里拉 雷亚尔 林吉特 第纳尔",
    "en": "yen yuan won peso pesos rupee rupees franc francs baht ruble rubles",
    "fr": "dollar dollars yen yens yuan yuans",
    "de": "Dollar Yen Yuan",
    "es": "dólar dólares yen yenes yuan yuanes",
}
# Names that are acceptable in a translation, but too vague to identify a unit in a source.
_VAGUE_NAMES = {
    "度": ["temperature-celsius", "temperature-fahrenheit"],
    "degrees": ["temperature-celsius", "temperature-fahrenheit"],
    "位": ["digital-bit"],
    "寸": ["length-inch"],
    "公里": ["speed-kilometer-per-hour"],
    "千米": ["speed-kilometer-per-hour"],
    "英里": ["speed-mile-per-hour"],
    "米": ["speed-meter-per-second"],
}
_LENGTH_CONTEXT = "距離|[時秒分]速|速[度さ]|全長|[長高深]さ|半径|直径|標高|幅|走[らりるれろっ行]|歩[かきくけい]|泳|離れ"
_MASS_CONTEXT = "体重|重[さい量く]|[痩や]せ|太[っりる]|[減増]量|ダイエット|荷物|肉"
# For each ambiguous name: the words in the same sentence that select each unit.
_CONTEXT_PATTERNS = {
    "キロ": {
        "length-kilometer": f"{_LENGTH_CONTEXT}|キロ(?:ほど)?(?:先|地点|圏|[東西南北])|沖|渋滞|マラソン|道のり|コース",
        "mass-kilogram": f"{_MASS_CONTEXT}|(?<![南北欧日])米[をがは0-9]|砂糖|小麦",
    },
    "ミリ": {
        "length-millimeter": f"{_LENGTH_CONTEXT}|厚[さみ]|雨|降水|口径|レンズ|フィルム|隙間|ねじ|ネジ",
        "mass-milligram": "錠|含有|ビタミン|カフェイン",
        "volume-milliliter": "牛乳|ボトル|容量|注[ぎぐい]|(?<!降)水[をがは0-9]",
    },
    "ポンド": {
        "GBP": "払|[料代賃税罰賞資]金|価格|値段|費|予算|給|[万億]ポンド",
        "mass-pound": f"{_MASS_CONTEXT}|ステーキ",
    },
}
_CONTEXT_LENGTH = 60
_INFIX = compile_lazily(" ?[多余-]? ?(?:个(?!百分点))?")  # 100多公里, a 5-mile walk, 8个字节
_KATAKANA_PAIR = compile_lazily("[ァ-ヺー]{2}")
_NON_UNIT_COMPOUND = compile_lazily("元[素組组件気旦]|升[级級]|米[国國]|节[课目点車车]")


class UnitMatch(NamedTuple):
    start: int
    end: int
    name: str
    units: frozenset[str]


def get_table_name(language: str) -> str:
    return "zh_Hant" if is_traditional(language) else get_base_code(language)


@functools.cache
def _build_index(language: str) -> dict[str, frozenset[str]]:
    """Map each name that `language` uses, symbols included, to the units that it may denote."""
    index: dict[str, set[str]] = defaultdict(set)
    for table_name in (SYMBOL_TABLE, get_table_name(language)):
        for unit, names in load_table(table_name).items():
            if not unit.startswith((WEEKDAY_PREFIX, REGION_PREFIX)):
                for name in names:
                    index[_remove_spaces(name, language)].add(unit)
        for unit, extra_names in _EXTRA_NAMES.get(table_name, {}).items():
            for name in extra_names.split(" "):
                index[name.replace("\xa0", " ")].add(unit)
    currencies = {
        code: " ".join(names) for code, names in load_table(get_table_name(language)).items() if code.isupper()
    }
    for name in _SHORT_CURRENCY_NAMES.get(get_table_name(language), "").split():
        index[name].update(code for code, names in currencies.items() if name in names)
    return {name: frozenset(units) for name, units in index.items() if units}


def _remove_spaces(name: str, language: str) -> str:
    """CLDR writes オーストラリア ドル with a space, which running text omits."""
    return name.replace(" ", "") if get_base_code(language) in UNSPACED_LANGUAGES else name


def match_unit_after(text: str, start: int, language: str) -> UnitMatch | None:
    """Match the longest whole unit name at `start`, the end of a number. キロ does not match in キロカロリー."""
    index = _build_index(language)
    if infix := _INFIX.match(text, start):
        start = infix.end()
    if text[start : start + 1] not in _get_initials(language):
        return None
    for end in range(min(len(text), start + MAX_NAME_LENGTH), start, -1):
        name = _remove_spaces(text[start:end], language).replace("・", "")
        if name in index and text[end - 1] not in " ・" and _is_word_end(text, end, language):
            return UnitMatch(start, end, name, index[name])
    return None


def match_currency_before(text: str, end: int, language: str) -> UnitMatch | None:
    """Match a currency symbol, such as ￥ or HK$, that ends at `end`, the start of a number."""
    if text[end - 1 : end] == " ":
        end -= 1
    if end == 0 or text[end - 1] not in "$＄¥￥€£￡₩₹₪₫₱":
        return None
    index = _build_index(language)
    for start in range(max(0, end - 3), end):
        if text[start:end] in index:
            return UnitMatch(start, end, text[start:end], index[text[start:end]])
    return None


@functools.cache
def _get_initials(language: str) -> frozenset[str]:
    return frozenset(name[0] for name in _build_index(language))


def _is_word_end(text: str, end: int, language: str) -> bool:
    last, following = text[end - 1], text[end : end + 1]
    if _KATAKANA_PAIR.match(text, end - 1) or _NON_UNIT_COMPOUND.match(text, end - 1):
        return False
    if not last.isalpha() or not following.isalnum():
        return True
    if get_base_code(language) in UNSPACED_LANGUAGES or get_base_code(language) == "ko":
        return not (last.isascii() and (following.isascii() or following in "²³"))
    return False


def find_vague_units(text: str, start: int) -> frozenset[str]:
    """Return the units that a vague name at `start`, such as 度 for °C, may denote in a translation."""
    following = text[start : start + 8].lstrip()
    return frozenset(unit for name, units in _VAGUE_NAMES.items() if following.startswith(name) for unit in units)


def is_ambiguous(match: UnitMatch) -> bool:
    return match.name in _CONTEXT_PATTERNS and len(match.units) > 1


def disambiguate_unit(match: UnitMatch, sentence: str) -> UnitMatch:
    """Narrow an ambiguous `match` to one unit, if the words of `sentence` select that unit and no other."""
    context = sentence[max(0, match.start - _CONTEXT_LENGTH) : match.end + _CONTEXT_LENGTH]
    units = [unit for unit, pattern in _CONTEXT_PATTERNS.get(match.name, {}).items() if re.search(pattern, context)]
    return match._replace(units=frozenset(units)) if len(units) == 1 else match


def is_symbol(name: str) -> bool:
    """Return whether `name` is written the same in every language, as kg and % are."""
    return name in _build_index(SYMBOL_TABLE)


def format_unit(match: UnitMatch, language: str) -> str:
    """Return the unit's name in `language`. Without one, return its symbol, or else the name in the source."""
    if is_symbol(match.name):
        return match.name
    for table_name in (get_table_name(language), SYMBOL_TABLE):
        table = load_table(table_name)
        names = [_remove_spaces(table[unit][0], language) for unit in sorted(match.units) if unit in table]
        if not names:
            continue
        if not all(unit.isupper() for unit in match.units):
            return names[0]
        # Several currencies are written as the part that their names share: 比索 for any peso.
        shared_suffix = os.path.commonprefix([name[::-1] for name in names])[::-1].strip()
        if shared_suffix in _build_index(language):
            return shared_suffix
    return match.name
