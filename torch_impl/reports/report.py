"""Render report.html, the one-page summary of a training run."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch_impl.reports.page import render_template

PLOTTED_METRICS = ("loss", "dev_loss", "dev_chrf", "tokens_per_second")
MAX_TICK_INTERVALS = 5  # within the range of the data; rounding outwards can add one


def render_report(name: str, run: dict[str, Any], parity: dict[str, Any], history: list[dict[str, Any]]) -> bytes:
    """Return the report of the run `name`, from its run.json (`run`), parity.json and metrics.jsonl (`history`)."""
    best_entries = [entry for entry in history if entry["is_best"] and "dev_chrf" in entry]
    return render_template(
        "report.html",
        name=name,
        run=run,
        parity=parity,
        history=history,
        curves={metric: _extract_curve(history, metric) for metric in PLOTTED_METRICS},
        best=best_entries[-1] if best_entries else None,
        compute_ticks=compute_ticks,
        timedelta=timedelta,
    )


def _extract_curve(history: list[dict[str, Any]], metric: str) -> list[tuple[int, float]]:
    """Return the (step, value) points of `metric`, without missing and non-finite values."""
    return [(entry["step"], entry[metric]) for entry in history if math.isfinite(entry.get(metric, math.nan))]


def compute_ticks(values: Sequence[float], min_interval: float = 0.01) -> list[float]:
    """Return axis ticks that cover `values`, at an interval of 1, 2 or 5 times a power of ten."""
    low = min(values)
    high = max(values)
    if low == high:
        low = 0
        high = high or 1
    raw_interval = max((high - low) / MAX_TICK_INTERVALS, min_interval)
    magnitude = 10 ** math.floor(math.log10(raw_interval))
    interval = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= raw_interval)
    return [index * interval for index in range(math.floor(low / interval), math.ceil(high / interval) + 1)]
