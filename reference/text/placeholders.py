"""Placeholders: the format arguments in a user's text, and the tokens that replace protected text for the model."""

from reference.text.patterns import compile_lazily

PRINTF_PATTERN = r"%(?:[0-9]+\$|\(\w+\))?[-+#0]?[0-9*]{0,3}(?:\.[0-9*]{1,2})?(?:hh?|ll?|z)?[sdiufFeEgGxXocprv@]"
BRACES_PATTERN = r"[$#%]?\{\{?[^{}。、\t\n]{0,80}+\}\}?"
_FORMAT_ARGUMENT = compile_lazily(f"%%|((?<![0-9]){PRINTF_PATTERN}|{BRACES_PATTERN})")


def find_placeholders(text: str) -> list[str]:
    """Return the printf and brace format arguments in `text`, such as `%1$s` and `{name}`, in order."""
    return [argument for argument in _FORMAT_ARGUMENT.findall(text) if argument]


def format_placeholder(index: int) -> str:
    """Return X1 for `index` 0, and so on. A model reads these as nouns, and copies them more reliably than braces."""
    return f"X{index + 1}"
