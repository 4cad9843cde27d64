"""Render the Jinja templates. Autoescaping is on, so user text cannot inject markup."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

_ENVIRONMENT = Environment(
    loader=PackageLoader("torch_impl.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_template(template_name: str, **context: Any) -> bytes:
    """Return the rendered template as UTF-8. A lone surrogate in `context` becomes "?"."""
    return _ENVIRONMENT.get_template(template_name).render(context).encode(errors="replace")
