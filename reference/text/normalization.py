"""Unicode normalization of source and target text, which is the same in training and in translation."""

import re
import unicodedata

from reference.text.languages import KANA
from reference.text.patterns import compile_lazily

_DIGIT = "[0-9０-９]"
_FULL_WIDTH = "[０-９Ａ-Ｚａ-ｚ]"
# Full-width punctuation is converted only inside a number or an address, as in ３．１４: elsewhere Chinese needs it.
_VARIANT = compile_lazily(
    rf"""[\uff61-\uff9f]{{1,64}}                                   # half-width kana
       | [\u2e80-\u2fd5\u3220-\u3243\u32ff-\u33ff\ufb00-\ufb06]    # radicals, ㈱, ㎏, ligatures
       | (?<=[一二三四五六七八九])[○◯]+(?=[一二三四五六七八九年])      # circles typed for 〇
       | ^[０-９]++(?=．[^０-９])                                   # the number of a list item
       | {_FULL_WIDTH}(?:[．／＿＠－：]*+{_FULL_WIDTH}|，[０-９]{{3}}(?![０-９]))*
       | (?<={_DIGIT})．(?={_DIGIT})""",
    re.VERBOSE,
)
_MAY_HAVE_VARIANT = compile_lazily(
    "[\u2e80-\u2fd5\u3220-\u3243\u32ff-\u33ff\ufb00-\ufb06○◯．０-９Ａ-Ｚａ-ｚ\uff61-\uff9f]"
)
# Text copied from a PDF has radicals instead of characters. NFKC leaves these unchanged, or maps them to an old form.
_RADICALS = dict(
    zip(
        "⺠⻁⻄⻅⻆⻉⻋⻑⻓⻔⻗⻘⻙⻚⻛⻜⻝⻡⻢⻣⻤⻥⻦⻧⻨⻩⻪⻫⻬⻭⻮⻯⻰⻲⻳⾭⼾",
        "民虎西见角贝车長长门雨青韦页风飞食首马骨鬼鱼鸟卤麦黄黾斉齐歯齿竜龙亀龟青户",
        strict=True,
    )
)
_JAPANESE_RADICALS = _RADICALS | {"⼾": "戸", "⿊": "黒"}
_TO_SUPERSCRIPT = str.maketrans("23", "²³")

_CONTROL = compile_lazily("[\x00-\x1f\x7f-\x9f]")
_INVISIBLE = compile_lazily(
    "[\xad\u061c\u180e\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff\ud800-\udfff]"
    # Zero-width joiners are significant in emoji and in some scripts, but not after Latin or CJK characters.
    "|(?<![^ -ɏ\u3000-\u9fff\uff00-\uffef])[\u200c\u200d]+"
)
_SELECTOR = compile_lazily("[\u034f\ufe00-\ufe0d\U000e0100-\U000e01ef]|(?<=[^\\W0-9])[\ufe0e\ufe0f]+")
_MAY_HAVE_SELECTOR = compile_lazily("[\u034f\ufe00-\ufe0f\U000e0100-\U000e01ef]")
# NFC takes quadratic time over a run of combining marks, so a long text is normalized in chunks.
_CHUNK = compile_lazily(r".{1,256}[\W\u1160-\u11ff]{0,64}", re.DOTALL)
_SPACING_DAKUTEN = compile_lazily("([ぁ-ヾ])([゛゜])")


def normalize(text: str) -> str:
    """Return `text` with one encoding for characters that look the same, and no control character or line break."""
    if _MAY_HAVE_SELECTOR.search(text):
        text = _SELECTOR.sub("", text)
    if not text.isprintable():
        text = _INVISIBLE.sub("", _CONTROL.sub(" ", text))
    if _MAY_HAVE_VARIANT.search(text):
        radicals = _JAPANESE_RADICALS if KANA.search(text) else _RADICALS
        text = _VARIANT.sub(lambda match: radicals.get(match[0]) or _fold_variant(match[0]), text.strip())
    if len(text) > 256:
        text = "".join(unicodedata.normalize("NFC", chunk) for chunk in _CHUNK.findall(text))
    else:
        text = unicodedata.normalize("NFC", text)
    if "゛" in text or "゜" in text:
        text = _SPACING_DAKUTEN.sub(_compose_dakuten, text)
    return " ".join(text.split())


def sanitize_output(decoded: str) -> str:
    """Normalize a model's output, and remove the U+FFFD that incomplete byte sequences decode to."""
    return normalize(decoded.replace("\ufffd", ""))


def _compose_dakuten(match: re.Match[str]) -> str:
    """Return ガ for カ゛. A kana that has no voiced form, as in あ゛, is unchanged."""
    combining_mark = "\u3099" if match[2] == "゛" else "\u309a"
    composed = unicodedata.normalize("NFC", match[1] + combining_mark)
    return composed if len(composed) == 1 else match[0]


def _fold_variant(variant: str) -> str:
    folded = unicodedata.normalize("NFKC", variant).replace("○", "〇").replace("◯", "〇")
    return folded.translate(_TO_SUPERSCRIPT) if "\u3371" <= variant <= "\u33df" else folded  # ㎡ is m², not m2
