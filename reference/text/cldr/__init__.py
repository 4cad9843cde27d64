"""Names of units, currencies, weekdays and regions, from Unicode's Common Locale Data Repository (CLDR).

The tables are © Unicode, Inc., under the license in LICENSE.txt. `python -m reference.text.cldr.generate` writes them.
"""

import functools
from pathlib import Path

TABLE_DIRECTORY = Path(__file__).parent
SYMBOL_TABLE = "symbols"  # kg, € and EUR, which all languages share
REGION_PREFIX = "region-"  # region-EU is the European Union
WEEKDAY_PREFIX = "weekday-"  # weekday-0 is Monday


@functools.cache
def load_table(name: str) -> dict[str, list[str]]:
    """Return the names of each identifier in table `name`, preferred name first, or {} if there is no such table."""
    path = TABLE_DIRECTORY / f"{name}.tsv"
    if not path.is_file():
        return {}
    rows = [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]
    return {row[0]: row[1:] for row in rows}
