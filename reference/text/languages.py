"""Language codes and names, and the scripts that languages are written in."""

import functools
import re

from reference.text.patterns import compile_lazily

UNSPACED_LANGUAGES = {"ja", "zh", "yue", "th", "lo", "km", "my"}
HAN_SCRIPT_LANGUAGES = {"ja", "zh", "yue"}
NAMES = {
    "ja": "jp|jpn|japanese|日本語|日本语|日语|日語|日文|和文",
    "zh": "cn|zho|chi|cmn|(simplified |traditional |mandarin )?chinese|(简体|繁體)?中文|中国語|中國語|汉语|漢語",
    "en": "eng|english|英語|英语|英文",
    "ko": "kor|korean|한국어|韓国語|韩语",
    "fr": "fra|fre|french|français",
    "de": "deu|ger|german|deutsch",
    "es": "spa|spanish|español",
    "it": "ita|italian|italiano",
    "pt": "por|portuguese|português",
    "ru": "rus|russian|русский",
}
LATIN_LETTERS = "A-Za-zÀ-ÖØ-öø-ɏ\u1e00-\u1eff"
HAN = re.compile("[々\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]")
KANA = re.compile("[ぁ-ゖァ-ヺｦ-ﾝ]")
_HIRAGANA = compile_lazily("[ぁ-ゖ]")
_QUOTATION = compile_lazily("[“「《][^“「《”」》]*[”」》]")
_CHINESE_GRAMMAR = compile_lazily(
    "[們這嗎呢吧你妳她很沒]|(?<![排利自其])[我他][的是在不有想要也]|不是|什么|怎|一下|[有是]多[少高大]|是.{1,20}的|(?<![完終修満未読魅])了[。，！？]"
)
_LATIN_SCRIPT = "[A-Za-zÀ-ɏ\u1e00-\u1eff]"
_SCRIPT_PATTERNS = {
    "ja": f"{KANA.pattern}|{HAN.pattern}",
    "zh yue": HAN.pattern,
    "ko": "[가-힣\u1100-\u11ff\u3131-\u318e]",
    "en fr de es it pt nl sv da no fi pl cs hu ro tr vi id ms": _LATIN_SCRIPT,
    "ru uk be bg mk": "[\u0400-\u04ff]",
    "ar fa ur": "[\u0600-\u06ff]",
    "hi mr ne": "[\u0900-\u097f]",
    "el": "[\u0370-\u03ff]",
    "he": "[\u0590-\u05ff]",
    "th": "[\u0e00-\u0e7f]",
}


@functools.lru_cache
def get_base_code(language: str) -> str:
    """Return the two-letter code of `language`: zh for zh, zh_CN and zho_Hans."""
    code = re.split("[-_]", language.lower())[0]
    for base_code, names in NAMES.items():
        if re.fullmatch(names, code):
            return base_code
    return code


@functools.lru_cache
def get_script_pattern(language: str) -> re.Pattern[str] | None:
    """Return a pattern for one character of the script of `language`, or None if that is unknown or romanized."""
    if "latn" in language.lower():
        return None
    for codes, pattern in _SCRIPT_PATTERNS.items():
        if get_base_code(language) in codes.split():
            return re.compile(pattern)
    return None


def uses_latin_script(language: str) -> bool:
    """Return whether Latin words may be words of `language`, as they may if its script is unknown."""
    script = get_script_pattern(language)
    return script is None or script.pattern == _LATIN_SCRIPT


@functools.lru_cache
def is_traditional(language: str) -> bool:
    """Return whether `language` is Chinese in Traditional characters."""
    return bool(re.search("(?i)^yue|[-_](hant|tw|hk|mo)", language))


def has_words(text: str, language: str) -> bool:
    """Return whether `text` has a character in the script of `language`.

    Training drops text that has none, so such text is copied instead of translated.
    """
    script = get_script_pattern(language)
    return bool(script.search(text)) if script else any(map(str.isalnum, text))


def is_other_han_language(text: str, language: str) -> bool:
    """Return whether `text` is clearly Chinese although `language` is Japanese, or the reverse."""
    if get_base_code(language) == "zh":
        hiragana_count = len(_HIRAGANA.findall(_QUOTATION.sub("", text)))
        return 2 * hiragana_count > max(2, len(HAN.findall(text)))
    if get_base_code(language) != "ja" or KANA.search(text):
        return False
    return bool(_CHINESE_GRAMMAR.search(text)) or any(map(_is_simplified_only, HAN.findall(text)))


def _is_simplified_only(character: str) -> bool:
    return not character.encode("cp932", "ignore") and bool(character.encode("gb2312", "ignore"))
