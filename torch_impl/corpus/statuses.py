"""Workflow statuses: map each translation tool's values to REJECTED, FUZZY, UNTRANSLATED, or "" for a usable target."""

import re
from typing import Any

from torch_impl.corpus.entry import FUZZY, REJECTED, UNTRANSLATED
from torch_impl.corpus.inline_codes import get_local_attributes

STATUS_LABELS = ("status", "state", "fuzzy")  # The names of a table's status column.

# These match a value in lowercase, without separators or a prefix such as `x-`.
_STATUS_PATTERNS = {
    REJECTED: re.compile("rejected.*"),
    UNTRANSLATED: re.compile("untranslated|nottranslated|notstarted|needstranslation"),
    FUZZY: re.compile(
        "fuzzy.*|draft|needs(review.*|adaptation|l10n|editing)|(mt|tm)suggestion"
        "|partiallyedited|pretranslated|machinetranslated|assembledfromfragments"  # memoQ
    ),
}
# In a table or a translation memory, these values can describe a finished translation, so they apply only to XLIFF.
_XLIFF_INITIAL_STATES = {"new", "initial", "unspecified"}
_TMX_STATUS_PROPERTY = re.compile("(?i)(confirmationlevel|status|state)$")


def get_table_status(label: str, cell: str) -> str:
    """Return the status that `cell` states in the column named `label`, one of `STATUS_LABELS`."""
    if label == "fuzzy":  # A Boolean column, as in Weblate's CSV export.
        return FUZZY if cell.strip().lower() in ("true", "yes", "1") else ""
    return _parse_status(cell)


def get_tmx_status(element: Any) -> str:
    """Return the status in the `prop` children of `element`, a `tu` or a `tuv`. Trados writes x-ConfirmationLevel."""
    for prop in element.iterfind("{*}prop"):
        if _TMX_STATUS_PROPERTY.search(prop.get("type", "")) and (status := _parse_status(prop.text or "")):
            return status
    return ""


def get_xliff_status(unit: Any, segment_id: str | None) -> str:
    """Return the status of `unit`, a `trans-unit` or a `segment`, or of its segment with the id `segment_id`."""
    inherited_flags = (element.get("translate") for element in (unit, *unit.iterancestors()))
    if next(filter(None, inherited_flags), "yes") == "no":
        return UNTRANSLATED

    for definition in unit.iterfind("{*}seg-defs/{*}seg"):  # Trados omits `conf` from an untranslated segment.
        is_selected = segment_id is None or definition.get("id") == segment_id.replace("_x0020_", " ")
        if is_selected and (status := _parse_xliff_status(definition.get("conf", "Unspecified"))):
            return status

    attributes = get_local_attributes(unit)
    if "status" in attributes:  # memoQ
        percent = attributes.get("percent", "")
        is_exact_match = attributes["status"] == "PreTranslated" and percent.isdecimal() and int(percent) >= 100
        return "" if is_exact_match else _parse_xliff_status(attributes["status"])

    target = unit.find("{*}target")
    if target is not None:
        attributes |= get_local_attributes(target)
    return _get_standard_status(attributes)


def _get_standard_status(attributes: dict[str, str]) -> str:
    """Return the status in the attributes that XLIFF 1.2 and 2 define for a unit and its target."""
    state = attributes.get("state", "")
    qualifier_status = _parse_status(attributes.get("state-qualifier", ""))
    if state in ("final", "signed-off") or attributes.get("approved") == "yes":
        return ""
    if qualifier_status == REJECTED:
        return REJECTED
    if state:  # It overrides the other qualifiers: a fuzzy match in the state "translated" has been edited.
        return _parse_status(attributes.get("subState", "")) or _parse_xliff_status(state)
    return FUZZY if attributes.get("approved") == "no" else qualifier_status


def _normalize_status(value: str) -> str:
    return re.sub(r"^x-|^\w+:|[-_\s]", "", value[:100].lower())


def _parse_status(value: str) -> str:
    normalized_value = _normalize_status(value)
    return next((status for status, pattern in _STATUS_PATTERNS.items() if pattern.fullmatch(normalized_value)), "")


def _parse_xliff_status(value: str) -> str:
    return UNTRANSLATED if _normalize_status(value) in _XLIFF_INITIAL_STATES else _parse_status(value)
