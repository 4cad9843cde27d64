"""Print an array as tables, with named axes and tokens as row and column labels."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from reference.debugger.gradients import is_gradient_name
from reference.debugger.labels import Vocabulary, format_token, format_tokens
from reference.debugger.tables import COLUMN_SEPARATOR, get_column_widths, get_terminal_width, print_table
from reference.errors import require

MAX_TABLES = 8
MAX_UNLABELED_ROWS = 16
MAX_FULL_VOCAB_SIZE = 32  # for a larger vocabulary, only the top TOP_K entries of each row are printed
TOP_K = 4


class AxisLabeler(NamedTuple):
    """Provides the token labels of the S, T and V axes."""

    tokenizer: Vocabulary
    ids_by_axis: Mapping[str, np.ndarray]  # maps "S" and "T" to token ids of shape (batch, length)

    @classmethod
    def from_path(
        cls, path: str, tokenizer: Vocabulary, source_BS: np.ndarray | None, target_BT: np.ndarray | None
    ) -> Self:
        """Create the labeler for the component at `path`. In a sublayer, T indexes the queries and S the keys."""
        query_ids = source_BS if path.startswith("encoder") else target_BT
        key_ids = query_ids if "self_attention" in path else source_BS
        ids_by_axis = {}
        if query_ids is not None:
            ids_by_axis["T"] = query_ids
        if key_ids is not None:
            ids_by_axis["S"] = key_ids
        return cls(tokenizer, ids_by_axis)

    def get_labels(self, axis: str, size: int, batch_index: int | None) -> list[str] | None:
        """Return `size` labels for `axis` in the sentence at `batch_index`, or None if its tokens are unknown."""
        if axis == "V":
            return [format_token(self.tokenizer, token_id) for token_id in range(size)]
        ids = self.ids_by_axis.get(axis)
        if ids is None or (batch_index is None and len(ids) > 1):
            return None
        labels = format_tokens(self.tokenizer, ids[batch_index or 0])
        if size == 1:  # search computes logits for the last position only
            return labels[-1:]
        return labels if size == len(labels) else None


def format_shape(axes: str, shape: tuple[int, ...]) -> str:
    return " ".join(f"{axis}={size}" if axis.isalpha() else str(size) for axis, size in zip(axes, shape, strict=True))


def print_array(name: str, values: np.ndarray, axes: str, labeler: AxisLabeler, /, **selection: int) -> None:
    """Print one table of the last two axes per index of the leading axes. `selection`, such as H=0, filters them."""
    require(len(axes) == values.ndim, f"axes must have {values.ndim} letters, one per dimension, not {axes!r}")
    print(f"{name}  {format_shape(axes, values.shape)}")
    if values.ndim < 2 or axes[-2] == "B":  # each sentence has different labels, so it needs a separate table
        values = values[..., None, :]
        axes = f"{axes[:-1]}1{axes[-1]}"
    leading_axes = axes[:-2]
    leading_shape = values.shape[:-2]
    indices = _select_indices(leading_axes, leading_shape, selection)
    for index in indices[:MAX_TABLES]:
        print()
        coordinates = zip(leading_axes, index, leading_shape, strict=True)
        title = " ".join(f"{axis}={coordinate}" for axis, coordinate, size in coordinates if size > 1)
        if title:
            print(title)
        batch_index = index[0] if axes[0] == "B" else None
        _print_matrix(values[index], axes[-2:], labeler, batch_index=batch_index, is_gradient=is_gradient_name(name))
    if len(indices) > MAX_TABLES:
        print(f"\n… and {len(indices) - MAX_TABLES} more tables. Select some with `show(…, {leading_axes[-1]}=0)`.")


def _select_indices(axes: str, shape: tuple[int, ...], selection: Mapping[str, int]) -> list[tuple[int, ...]]:
    """Return the indices into `shape` that match `selection`, which maps an axis letter to a coordinate."""
    sizes = dict(zip(axes, shape, strict=True))
    for axis, coordinate in selection.items():
        require(
            coordinate in range(sizes.get(axis, 0)),
            f"cannot select {axis}={coordinate}: the leading axes are {format_shape(axes, shape) or 'empty'}",
        )
    indices = []
    for index in np.ndindex(shape):
        if all(selection.get(axis, coordinate) == coordinate for axis, coordinate in zip(axes, index, strict=True)):
            indices.append(index)
    return indices


def _print_matrix(
    matrix: np.ndarray, axes: str, labeler: AxisLabeler, *, batch_index: int | None, is_gradient: bool
) -> None:
    row_axis = axes[0]
    column_axis = axes[1]
    row_count, column_count = matrix.shape
    if row_axis == "1" or (row_count == 1 and matrix.dtype == bool):  # a mask's one row is broadcast to every query
        row_labels = [""]
    else:
        row_numbers = [str(index) for index in range(min(row_count, MAX_UNLABELED_ROWS))]
        row_labels = labeler.get_labels(row_axis, row_count, batch_index) or row_numbers
    visible_rows = matrix[: len(row_labels)]
    if column_axis == "V" and column_count > MAX_FULL_VOCAB_SIZE:
        _print_top_tokens(visible_rows, row_labels, labeler.tokenizer, by_magnitude=is_gradient)
    else:
        column_labels = labeler.get_labels(column_axis, column_count, batch_index)
        _print_grid(visible_rows, axes, row_labels=row_labels, column_labels=column_labels)
    if len(row_labels) < row_count:
        print(f"… and {row_count - len(row_labels)} more rows")


def _print_top_tokens(
    values_NV: np.ndarray, row_labels: list[str], tokenizer: Vocabulary, *, by_magnitude: bool
) -> None:
    print(f"Top {TOP_K} along V, by absolute value:" if by_magnitude else f"Top {TOP_K} along V:")
    rows = []
    for row_label, values_V in zip(row_labels, values_NV, strict=True):
        sort_keys_V = np.abs(values_V) if by_magnitude else values_V.astype(float)
        top_ids = np.argsort(-sort_keys_V, kind="stable")[:TOP_K]
        [cells] = _format_cells(values_V[None, top_ids])
        row = [row_label]
        for token_id, cell in zip(top_ids, cells, strict=True):
            row += [format_token(tokenizer, token_id), cell]
        rows.append(row)
    print_table(rows, align="<" + "<>" * TOP_K)


def _print_grid(matrix: np.ndarray, axes: str, *, row_labels: list[str], column_labels: list[str] | None) -> None:
    """Print `matrix` in full if it has `column_labels`. Otherwise number the columns, and print those that fit."""
    column_count = matrix.shape[1]
    if column_labels is None:
        matrix = matrix[:, : get_terminal_width()]
    corner = " \\ ".join(axis for axis in axes if axis.isalpha())
    column_numbers = [str(index) for index in range(matrix.shape[1])]
    rows = [[corner, *(column_labels or column_numbers)]]
    for row_label, cells in zip(row_labels, _format_cells(matrix), strict=True):
        rows.append([row_label, *cells])
    if column_labels is None:
        rows = _truncate_columns(rows, column_count)
    print_table(rows, align="<>")


def _format_cells(matrix: np.ndarray) -> list[list[str]]:
    """Format every element of `matrix`, in one notation that suits its largest finite magnitude."""
    if matrix.dtype.kind != "f":
        return [[str(value) for value in row] for row in matrix]
    max_magnitude = np.abs(matrix[np.isfinite(matrix)]).max(initial=0.0)
    if 0 < max_magnitude < 0.05 or max_magnitude > 1e4:
        format_spec = ".1e"
    elif max_magnitude < 10:
        format_spec = ".3f"
    else:
        format_spec = ".2f"
    return [[format(value, format_spec) if value else "0" for value in row] for row in matrix]


def _truncate_columns(rows: list[list[str]], data_column_count: int) -> list[list[str]]:
    """Cut `rows` to the terminal width. Append "…" if fewer than `data_column_count` columns follow the label."""
    right_edges = np.cumsum([width + len(COLUMN_SEPARATOR) for width in get_column_widths(rows)])
    visible_count = max(2, int(np.sum(right_edges < get_terminal_width() - 1)))
    if visible_count > data_column_count:
        return rows
    return [[*row[:visible_count], "…"] for row in rows]
