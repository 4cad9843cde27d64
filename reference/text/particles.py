"""Japanese particles, which show where a noun ends in text that has no spaces."""

from reference.text.languages import get_base_code
from reference.text.masks import NOUN
from reference.text.patterns import compile_lazily

# A particle, copula or honorific: what follows a noun, but does not start a sentence. はい and もう do not match.
PARTICLE_PATTERN = (
    "[ ]?(?:を|[がにへのはとでもや](?:[^ぁ-ゖ]|$|あ[りる]|い[るま]|[おごこそど]|な[いりるっ]|使|し[てた])"
    "|[にでと]は|にも|から|まで|より|で[すし]|でき|だ[っ。]|に[つよすし]|と[いし]|など|な[^ぁ-ゖ]|さ[んま]|くん|ちゃん|って)"
)
# One character of a noun. Hiragana counts unless it is a particle between two words, as in 猫は or の猫.
NOUN_CHARACTER = (
    rf"(?:[^\Wぁ-ゖ]|[{NOUN}]|(?!を|(?<=[^\Wぁ-ゖ]|[{NOUN}])(?:[がはにのでとへだ]|から|まで|など)"
    rf"|[がはにのでとへもやらたるてなだ](?:[^\Wぁ-ゖ]|[{NOUN}]))[ぁ-ゖ])"
)
_PARTICLE = compile_lazily(PARTICLE_PATTERN)


def is_noun_letter(character: str) -> bool:
    """Return whether `character` is a kanji or katakana, and so cannot be a particle."""
    return character.isalpha() and character > "ゖ"


def starts_with_particle(text: str, start: int) -> bool:
    return bool(_PARTICLE.match(text, start))


def is_sentence_continued(text: str, start: int, language: str) -> bool:
    """Return whether the text at `start` depends on what precedes it: it has a particle, or a lowercase letter."""
    if get_base_code(language) == "ja":
        return starts_with_particle(text, start)
    return text[start : start + 2].lstrip(" ")[:1].islower()
