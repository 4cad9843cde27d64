"""Write the tables of this package from Babel's copy of CLDR: `python -m reference.text.cldr.generate`.

Reading them at run time takes about a millisecond, and Babel stays a development dependency.
"""

import datetime
import re

from babel import Locale
from babel.core import get_cldr_version, get_global
from babel.numbers import get_currency_name, get_currency_symbol, get_territory_currencies

from reference.text.cldr import REGION_PREFIX, SYMBOL_TABLE, TABLE_DIRECTORY, WEEKDAY_PREFIX

LOCALES = ("ja", "zh", "zh_Hant", "ko", "en", "fr", "de", "es", "it", "pt", "ru")
_REGION_CODES = {"EU": "EU", "UK": "GB", "UN": "UN", "US": "US"}  # by the acronym that running text uses
# Durations and temperatures in plain degrees are counters. The other categories are mostly ordinary nouns.
_INCLUDED_UNIT = re.compile(
    "(area|digital|frequency|length|mass|power|pressure|speed|volume)-.*"
    "|electric-(.*ampere|ohm|volt)|energy-(.*calorie|.*joule|kilowatt-hour|becquerel|sievert)"
    "|duration-(milli|micro|nano)second|concentr-percent|temperature-(celsius|fahrenheit)|graphics-pixel"
)
# Rare units whose names are common words, such as point, stone, cup, 町 and 才.
_EXCLUDED_UNIT = re.compile(
    ".*-(jp|rin|sun|shaku|ken|cho|sai|koku|fun|kosaji|osaji|point|stone|cup|drop|pinch|dram|jigger|grain|rod|chain|slug"
    "|bar|ofhg|furlong|fathom|light|beaufort|gasoline|spoon|tablespoon|teaspoon|radius|mass|milliinch)(-.*)?"
)
# Symbols that are also words or parts of product names (in, 4K, 5G), and currency codes that are words.
_EXCLUDED_SYMBOL = re.compile(
    "[^gmLWV%€£¥₩₹₪₫₱$]|in|au|pc|pt|ac|bu|ct|CD|Da|ML|ALL|TOP|TRY|CUP|PHP|SOS|AMD|PEN|MAD|MOP|BOB"
)


def list_units() -> list[str]:
    units = map(str, Locale("en").unit_display_names)
    return sorted(unit for unit in units if _INCLUDED_UNIT.fullmatch(unit) and not _EXCLUDED_UNIT.fullmatch(unit))


def list_currencies() -> list[str]:
    """Return the ISO 4217 codes of the currencies that have been legal tender since 2020."""
    codes: set[str] = set()
    for territory in get_global("territory_currencies"):
        codes.update(get_territory_currencies(territory, datetime.date(2020, 1, 1), datetime.date.max))
    return sorted(codes)


def list_unit_names(locale: Locale, unit: str, width: str) -> list[str]:
    """Return the names that follow a number in `locale`, plural first. `width` is "long" or "short"."""
    patterns = locale._data["unit_patterns"].get(unit, {}).get(width, {})  # Babel has no public accessor for these
    names = []
    for plural_form in ("other", "one", "few", "many"):
        pattern = patterns.get(plural_form, "")
        if pattern.startswith("{0}"):
            names.append(" ".join(pattern.removeprefix("{0}").split()))
    return names


def build_language_table(locale: Locale) -> dict[str, list[str]]:
    table = {}
    for unit in list_units():
        names = list_unit_names(locale, unit, "long")
        if locale.language in ("zh", "ru"):  # their abbreviations are not the international symbols
            names += [name for name in list_unit_names(locale, unit, "short") if not name.isascii()]
        table[unit] = names
    for code in list_currencies():
        table[code] = [get_currency_name(code, count, locale) for count in (100, 1, 2)]
    for index in range(7):
        table[f"{WEEKDAY_PREFIX}{index}"] = [locale.days["format"][width][index] for width in ("wide", "abbreviated")]
    for acronym, code in _REGION_CODES.items():
        table[f"{REGION_PREFIX}{acronym}"] = [locale.territories[code]]
    return table


def build_symbol_table() -> dict[str, list[str]]:
    table = {}
    for unit in list_units():
        names = list_unit_names(Locale("ja"), unit, "short") + list_unit_names(Locale("en"), unit, "short")
        table[unit] = [name for name in names if re.fullmatch("[A-Za-zμΩ°%²³/]+", name)]
    for code in list_currencies():
        table[code] = [code, get_currency_symbol(code, "en")]
    return {key: [name for name in names if not _EXCLUDED_SYMBOL.fullmatch(name)] for key, names in table.items()}


def write_table(name: str, table: dict[str, list[str]]) -> None:
    lines = [f"# Generated from Unicode CLDR {get_cldr_version()} by generate.py. © Unicode, Inc.: see LICENSE.txt."]
    for identifier, names in table.items():
        if names:
            lines.append("\t".join([identifier, *dict.fromkeys(names)]))
    (TABLE_DIRECTORY / f"{name}.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    write_table(SYMBOL_TABLE, build_symbol_table())
    for locale_name in LOCALES:
        write_table(locale_name, build_language_table(Locale.parse(locale_name)))
