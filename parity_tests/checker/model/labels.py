"""Element labels, which make the analysis independent of how a model lays out its tensors.

Every element of an activation has an int64 label: the step that computed it, its token (input, row and position) and
its feature index. Running the model's own views, transposes and concatenations on the labels shows where each element
has gone. Label 0 marks an element that is a constant.
"""

import numpy as np

from reference.primitives import Floats, Ints

SIDES = ("source", "target")
MAX_LENGTH = 8192
MAX_ROW_COUNT = 8
UNKNOWN_TOKEN = len(SIDES) * MAX_ROW_COUNT * MAX_LENGTH  # after an operation that hides which token an element is of
_FEATURE_BITS = 24
_STEP_SHIFT = _FEATURE_BITS + UNKNOWN_TOKEN.bit_length()


def build_tokens(side: str, row_count: int, length: int) -> Ints:
    """Return the token numbers of a (row_count, length) batch of `side`."""
    rows_B1 = SIDES.index(side) * MAX_ROW_COUNT + np.arange(row_count)[:, None]
    return rows_B1 * MAX_LENGTH + np.arange(length)


def pack_labels(step_index: int, tokens: Ints, features: Ints) -> Ints:
    return ((step_index << _STEP_SHIFT) | (tokens << _FEATURE_BITS)) | features


def get_step_indices(labels: Ints) -> Ints:
    return labels >> _STEP_SHIFT


def get_distinct_step_indices(labels: Ints) -> list[int]:
    if not labels.size:
        return []
    first_index = int(labels.min()) >> _STEP_SHIFT
    if first_index == int(labels.max()) >> _STEP_SHIFT:
        return [first_index]
    return np.unique(get_step_indices(labels)).tolist()


def replace_step_index(labels: Ints, old_index: int, new_index: int) -> Ints:
    return np.where(get_step_indices(labels) == old_index, labels + ((new_index - old_index) << _STEP_SHIFT), labels)


def get_tokens(labels: Ints) -> Ints:
    return (labels & ((1 << _STEP_SHIFT) - 1)) >> _FEATURE_BITS


def get_features(labels: Ints) -> Ints:
    return labels & ((1 << _FEATURE_BITS) - 1)


def get_channels(labels: Ints) -> Ints:
    """Return the labels without their tokens, which identifies each element's step and feature."""
    return labels - (get_tokens(labels) << _FEATURE_BITS)


def get_rows(labels: Ints) -> Ints:
    return get_tokens(labels) // MAX_LENGTH % MAX_ROW_COUNT


def get_positions(labels: Ints) -> Ints:
    return get_tokens(labels) % MAX_LENGTH


def get_side(labels: Ints) -> str:
    """Return the input that the first element belongs to. Its token must be known."""
    return SIDES[int(get_tokens(labels.flat[:1])[0]) // (MAX_ROW_COUNT * MAX_LENGTH)]


def has_known_tokens(labels: Ints) -> bool:
    """Return whether every element is an activation whose token is known."""
    return bool(labels.size and labels.min() > 0 and get_tokens(labels).max() < UNKNOWN_TOKEN)


def is_constant_along(values: np.ndarray, axis: int | tuple[int, ...]) -> bool:
    return bool((values.min(axis=axis) == values.max(axis=axis)).all())


def scatter_by_label(labels: Ints, values: Floats) -> Floats:
    """Return `values` as (row, position, feature), with NaN where `labels` has no element."""
    indices = get_rows(labels), get_positions(labels), get_features(labels)
    dense_BTF = np.full([index.max() + 1 for index in indices], np.nan)
    dense_BTF[indices] = values
    return dense_BTF


def is_per_feature(labels: Ints, constant: Floats) -> bool:
    """Return whether `constant`, broadcast to the shape of `labels`, is the same for all tokens."""
    if constant.size == 1:
        return True
    if constant.size == constant.shape[-1]:  # a vector: check only the axes that it is broadcast over
        channels_NF = get_channels(labels).reshape(-1, labels.shape[-1])
        if is_constant_along(channels_NF, 0):
            return True
    values = np.broadcast_to(constant, labels.shape).ravel()
    _, first_indices, inverse = np.unique(get_channels(labels).ravel(), return_index=True, return_inverse=True)
    return bool((values == values[first_indices][inverse]).all())
