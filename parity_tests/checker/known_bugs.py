"""The catalog of known Transformer bugs, which all the checkers share.

Each table maps a description to the buggy computation. A description follows the component's name in a report, as in
"attention without the 1/√d scale".
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from parity_tests.checker.tolerance import is_close
from reference import embedding, layers
from reference.attention import causal_mask
from reference.config import NORM_EPSILON, POSITION_BASE
from reference.primitives import Bools, Floats, softmax
from torch_impl.parity.compare import FLOAT64_TOLERANCE


def masked_softmax(scores: Floats, may_attend: Bools, fill: float = -np.inf, axis: int = -1) -> Floats:
    """Return the softmax of `scores` along `axis`, after setting them to `fill` where `may_attend` is False."""
    masked_scores = np.where(may_attend, scores, fill)
    return softmax(masked_scores.swapaxes(axis, -1)).swapaxes(axis, -1)


def _softmax_with_tiled_mask(scores_BHTS: Floats, may_attend_B1TS: Bools) -> Floats:
    tiled_mask = np.tile(may_attend_B1TS, (scores_BHTS.shape[1], 1, 1, 1))
    return masked_softmax(scores_BHTS, tiled_mask.reshape(scores_BHTS.shape))


def _softmax_with_interleaved_mask(scores_BHTS: Floats, may_attend_B1TS: Bools) -> Floats:
    batch_size, head_count = scores_BHTS.shape[:2]
    mask_HBTS = may_attend_B1TS.repeat(head_count, axis=0).reshape(head_count, batch_size, *scores_BHTS.shape[2:])
    return masked_softmax(scores_BHTS, mask_HBTS.swapaxes(0, 1))


# The ratio of the buggy scale to the oracle's 1/√d, as a function of the head width and the head count.
SCALE_BUGS: dict[str, Callable[[int, int], float]] = {
    "without the 1/√d scale": lambda head_width, head_count: math.sqrt(head_width),
    "scaled by the model's width, not a head's": lambda head_width, head_count: 1 / math.sqrt(head_count),
    "scaled by 1/d, not 1/√d": lambda head_width, head_count: 1 / math.sqrt(head_width),
    "multiplied by √d, not divided": lambda head_width, head_count: head_width,
    "scaled by the number of heads, not a head's width": (
        lambda head_width, head_count: math.sqrt(head_width / head_count)
    ),
    "divided by the model's width, not by √d": lambda head_width, head_count: 1 / (head_count * math.sqrt(head_width)),
    "divided by d², not by √d": lambda head_width, head_count: head_width**-1.5,
}

# Functions from the scores (B, H, T, S) and the mask (B, 1, T, S) to the attention weights.
MASKING_BUGS: dict[str, Callable[[Floats, Bools], Floats]] = {
    "with the mask ignored": lambda scores, mask: softmax(scores),
    "with the mask inverted (True means may attend)": lambda scores, mask: masked_softmax(scores, ~mask),
    "with the mask inverted and a finite fill": lambda scores, mask: masked_softmax(scores, ~mask, fill=-1e9),
    "with the mask added to the scores as 0 and 1": lambda scores, mask: softmax(scores + mask),
    "with masked scores set to 0, not −∞": lambda scores, mask: masked_softmax(scores, mask, fill=0.0),
    "with masked scores set to a large positive number": lambda scores, mask: masked_softmax(scores, mask, fill=1e9),
    "with the mask applied after the softmax": lambda scores, mask: softmax(scores) * mask,
    "with the mask repeated across heads in the wrong order (repeat, not repeat_interleave)": _softmax_with_tiled_mask,
    "with the mask repeated across heads in the wrong order (repeat_interleave, not repeat)": (
        _softmax_with_interleaved_mask
    ),
}
SOFTMAX_BUGS: dict[str, Callable[[Floats, Bools], Floats]] = {
    "with the softmax over queries": lambda scores, mask: masked_softmax(scores, mask, axis=-2),
    "with the softmax over heads": lambda scores, mask: masked_softmax(scores, mask, fill=-1e9, axis=1),
    "with the softmax over the batch": lambda scores, mask: masked_softmax(scores, mask, fill=-1e9, axis=0),
    "with the softmax taken twice": lambda scores, mask: softmax(masked_softmax(scores, mask)),
    "without the softmax": lambda scores, mask: np.where(mask, scores, 0.0),
}

CAUSAL_MASK_BUGS: dict[str, Callable[[int], Bools]] = {
    "inverted (True means may attend)": lambda length: ~causal_mask(length),
    "without the diagonal": lambda length: np.tri(length, k=-1, dtype=bool),
    "that shows the next token": lambda length: np.tri(length, k=1, dtype=bool),
    "transposed": lambda length: causal_mask(length).T,
}

SPLIT_BY_RESHAPE = "with heads split by a reshape alone"
MERGED_BY_RESHAPE = "with heads merged by a reshape alone"


def split_by_reshape(states_BTD: Floats, head_count: int) -> Floats:
    batch_size, length, _ = states_BTD.shape
    return states_BTD.reshape(batch_size, head_count, length, -1)


def merge_by_reshape(heads_BHTK: Floats) -> Floats:
    batch_size, _, length, _ = heads_BHTK.shape
    return heads_BHTK.reshape(batch_size, length, -1)


def to_half_split(features: Floats) -> Floats:
    """Reorder the last axis from interleaved pairs (x₀ y₀ x₁ y₁) to halves (x₀ x₁ y₀ y₁)."""
    return np.concatenate([features[..., 0::2], features[..., 1::2]], axis=-1)


def to_interleaved(features: Floats) -> Floats:
    """Reorder the last axis from halves (x₀ x₁ y₀ y₁) to interleaved pairs (x₀ y₀ x₁ y₁)."""
    return np.stack(np.split(features, 2, axis=-1), axis=-1).reshape(features.shape)


def make_sinusoid_builder(
    compute_exponent: Callable[[Floats, int], Floats], base: float = POSITION_BASE
) -> Callable[[int, int], Floats]:
    """Return a function of (length, width) whose feature i has the angle t / base^compute_exponent(i, width).

    The oracle's exponent is 2⌊i/2⌋ / width.
    """

    def build_table(length: int, width: int) -> Floats:
        features = np.arange(width, dtype=np.float64)
        angles = np.arange(length)[:, None] / base ** compute_exponent(features, width)
        return np.where(features % 2 == 0, np.sin(angles), np.cos(angles))

    return build_table


def _build_table_without_cosines(length: int, width: int) -> Floats:
    return np.sin(embedding.position_angles(length, width)).repeat(2, axis=1)


SINUSOID_BUGS: dict[str, Callable[[int, int], Floats]] = {
    "with the exponent p/d, not 2p/d": make_sinusoid_builder(lambda i, d: i // 2 / d),
    "with the exponent doubled: 4p/d, not 2p/d": make_sinusoid_builder(lambda i, d: i // 2 * 4 / d),
    "with the exponent doubled, and different frequencies for each sine and its cosine": (
        make_sinusoid_builder(lambda i, d: 2 * i / d)
    ),
    "with different frequencies for each sine and its cosine": make_sinusoid_builder(lambda i, d: i / d),
    "with the exponent floored to 0 by an integer division": make_sinusoid_builder(lambda i, d: 0 * i),
    "with the exponent doubled, and floored by an integer division": make_sinusoid_builder(
        lambda i, d: i // 2 * 4 // d
    ),
    "with the exponent's sign flipped": make_sinusoid_builder(lambda i, d: i // 2 * -2 / d),
    "with the base 1,000, not 10,000": make_sinusoid_builder(lambda i, d: i // 2 * 2 / d, base=1000.0),
    "with sines instead of cosines": _build_table_without_cosines,
}

POSITIONS_ALONG_BATCH = "with positions added along the batch, not along the sequence"
CONSTANT_POSITION = "with one position for every token"


def describe_repeated_positions(positions_TD: Floats) -> str | None:
    """Return the bug's description if two rows of `positions_TD` are equal, and otherwise None."""
    tolerance = 1e-9 * np.abs(positions_TD).max()
    projections_T = positions_TD @ np.cos(np.arange(positions_TD.shape[1]))  # equal rows have equal projections
    for position in range(1, len(positions_TD)):
        nearest = int(np.abs(projections_T[:position] - projections_T[position]).argmin())
        if np.abs(positions_TD[nearest] - positions_TD[position]).max() > tolerance:
            continue
        if position == 257 and nearest == 256:  # 257 is the first integer that bfloat16 cannot represent
            return "with positions counted in bfloat16, which rounds 257 to 256"
        if nearest < position - 1:
            return f"with positions that start again at {position}"
        return CONSTANT_POSITION if position == 1 else f"with positions that stop advancing after {position - 1}"
    return None


# A norm divides by (variance^a + ε)^b. The keys are (a, b).
_NORM_EXPONENT_BUGS = {
    (1.0, 0.5): "",
    (0.5, 1.0): "with ε added after the square root",
    (1.0, 1.0): "with the variance squared, or its square root left out",
    (2.0, 0.5): "with the variance squared",
    (2.0, 1.0): "with the variance squared, and no square root",
    (0.5, 0.5): "with the square root taken twice",
}
_NORM_AXIS_BUGS = {
    (2,): "",
    (1,): "over the tokens, not the features",
    (0,): "over the batch, not the features",
    (1, 2): "over whole sequences, not single tokens",
    (0, 1, 2): "over the whole batch, not single tokens",
}
_MAX_NORM_EPSILON = 0.02


class NormVariant(NamedTuple):
    """A correct or buggy normalization of (batch, length, width) states. The defaults are the oracle's LayerNorm."""

    is_centered: bool = True
    ddof: int = 0
    exponents: tuple[float, float] = (1.0, 0.5)
    axes: tuple[int, ...] = (2,)
    epsilon: float = NORM_EPSILON

    def describe_bug(self) -> str:
        """Return the description of this variant's bugs, which is empty for LayerNorm and RMSNorm."""
        descriptions = [_NORM_EXPONENT_BUGS[self.exponents], _NORM_AXIS_BUGS[self.axes]]
        if self.ddof:
            descriptions.insert(0, "with the variance divided by n − 1")
        return ", and ".join(filter(None, descriptions))

    def format_epsilon(self) -> str:
        return np.format_float_scientific(self.epsilon, precision=1, trim="-", exp_digits=1).replace(".e", "e")

    def compute_moments(self, states_BTD: Floats) -> tuple[Floats, Floats]:
        """Return the states, centered if `is_centered`, and their variance."""
        if self.is_centered:
            states_BTD = states_BTD - states_BTD.mean(self.axes, keepdims=True)
        count = math.prod(states_BTD.shape[axis] for axis in self.axes)
        return states_BTD, (states_BTD**2).sum(self.axes, keepdims=True) / (count - self.ddof)

    def normalize(self, states_BTD: Floats, gain: Floats, bias: Floats | float = 0.0) -> Floats:
        if self.describe_bug():
            centered_BTD, variance = self.compute_moments(states_BTD)
            return centered_BTD / (variance ** self.exponents[0] + self.epsilon) ** self.exponents[1] * gain + bias
        # The oracle's ε is fixed. Multiplying its input by c is equivalent to dividing ε by c².
        scaled_BTD = states_BTD * math.sqrt(NORM_EPSILON / max(self.epsilon, 1e-40))
        oracle = layers.layer_norm if self.is_centered else layers.rms_norm
        return oracle({"gain": gain}, scaled_BTD) + bias

    def fit_epsilon(
        self,
        states_BTD: Floats,
        actual_BTD: Floats,
        *,
        gain: Floats,
        bias: Floats | float,
        mask_BT: Bools,
        tolerance: float = FLOAT64_TOLERANCE,
    ) -> "NormVariant | None":
        """Return this variant with the ε that maps `states_BTD` to `actual_BTD` where `mask_BT` is True, or None."""
        centered_BTD, variance = self.compute_moments(states_BTD)
        divisors_BTD = centered_BTD * gain / (actual_BTD - bias)
        estimates = (divisors_BTD ** (1 / self.exponents[1]) - variance ** self.exponents[0])[mask_BT]
        estimates = estimates[np.isfinite(estimates)]
        if not estimates.size:
            return None
        epsilon = float(np.median(estimates))
        if epsilon <= 4e-15 * np.nanmedian(variance):  # ε is below the rounding error of the estimates
            epsilon = 0.0
        if epsilon >= max(_MAX_NORM_EPSILON, tolerance * np.nanmedian(variance)):
            return None
        variant = self._replace(epsilon=epsilon)
        expected_BTD = variant.normalize(states_BTD, gain, bias)
        return variant if is_close(actual_BTD[mask_BT], expected_BTD[mask_BT], tolerance) else None


def iterate_norm_variants() -> Iterator[NormVariant]:
    """Yield LayerNorm and RMSNorm, and then their buggy variants."""
    options = itertools.product(_NORM_AXIS_BUGS, _NORM_EXPONENT_BUGS, (0, 1), (True, False))
    for axes, exponents, ddof, is_centered in options:
        if axes == (2,) or (is_centered and math.prod(exponents) == 0.5):
            yield NormVariant(is_centered, ddof, exponents, axes)


# Bugs in cached decoding. `check_decoding` finds them by comparing two recordings, so they need only a description.
WRONG_CACHE_POSITION = "The position offset is wrong: a new token's position is the number of tokens before it."
WRONG_CACHE_MASK = "The mask, or its sliding window, is not aligned with the cache."
TOP_LEFT_CACHE_MASK = (
    "The causal mask is aligned with the top-left corner, as is_causal=True and tril() are. With a cache, it must be "
    "aligned with the bottom-right corner: tril(key_count - query_count)."
)
UNMASKED_CACHE_SLOTS = "The mask does not hide the slots of the cache that have not been written."
UNMASKED_PREFILL = "The causal mask is missing when several tokens are fed at once, as in a prefill."
WRONG_SOURCE_MASK = "Cross-attention has another padding mask for the source than in the full pass."
UNUSED_CACHE = "The earlier keys and values are missing: the cache is not passed on, or not extended."
WRONG_CACHE_CONTENTS = (
    "The cache does not hold the keys and values of the full pass. Look at the index at which they are written, their "
    "order, whether each layer has its own cache, and whether keys are cached with their position encoding."
)
CACHE_NOT_RESET = "The cache is kept between calls. Reset it, and any position counter, before each new sequence."
NON_CAUSAL_FULL_PASS = (
    "In the full pass, later tokens change the logits of earlier ones, so its causal mask is missing. If the model "
    "builds that mask only in training mode, set its dropout to 0 and begin `call` with model.train()."
)
WRONG_DECODING_LOOP = (
    "The layers agree with the full pass, so look at the tokens that `decode` feeds, and at the logits that it returns."
)
DROPOUT_IN_EVALUATION = "Dropout is active after eval(). Pass training=self.training, or a dropout rate of 0."

# Bugs in a port. {actual} and {expected} are the names of weights.
ROPE_PERMUTATION_HINT = "Converting between the two RoPE layouts permutes the rows of the query and key weights."
TRANSPOSED_WEIGHT = (
    "{actual} is transposed: it is the transpose of expected's {expected}. nn.Linear stores (outputs, inputs), and "
    "GPT-2's Conv1D and Flax store (inputs, outputs)."
)
PERMUTED_ROWS = (
    "{actual} is permuted: it has the rows of expected's {expected}, in another order. "
    f"{ROPE_PERMUTATION_HINT} If this port does change the layout, compare RoPE's base and positions."
)
PERMUTED_WEIGHT = (
    "{actual} is permuted: it has the elements of expected's {expected}, in another order, as after a reshape that "
    "should have been a transpose."
)
UNLOADED_WEIGHT = "{actual} was probably never loaded: no weight that expected uses has its values."
SWAPPED_WEIGHTS = "Its input is computed with expected's {actual}, not with {expected}: two weights may be swapped."
WRONG_PROJECTION_INPUT = (
    "Its weights are among expected's. So it lacks a bias, has another layer's weights, or gets another input: an "
    "operation before it is missing, or the heads are merged in another order."
)
WRONG_ROPE = (
    "The rotary position embedding (RoPE) differs: in its base, its positions, or its layout (interleaved pairs or "
    f"halves). {ROPE_PERMUTATION_HINT}"
)

# Bugs in a training step. The keys are the index of a label minus the index of the input token at the same position.
LABEL_OFFSET_BUGS = {
    0: "The labels are not shifted: each position is trained to copy its own input token. Use ids[:, 1:] as labels.",
    2: (
        "The labels are shifted twice: each position is trained to predict the token after next. A model that takes "
        "`labels=`, as those of transformers do, shifts them itself."
    ),
    -1: "The labels are shifted the wrong way: each position is trained to predict the previous token.",
}
LABELS_SHIFTED_ALONG_BATCH = (
    "The labels are shifted along the batch, not along the sequence. The step gets ids as (batch, length)."
)
MISALIGNED_LABELS = (
    "The labels are not the next tokens. Logits and labels may be flattened in different orders, as when one is "
    "(length, batch) and the other is (batch, length)."
)
WRAPPED_LABELS = "The labels are shifted with a wrap-around, as by roll(): the last position predicts the first token."
LOSS_OVER_PADDING = "The loss includes padding: positions whose label is {pad} get a gradient. Pass ignore_index={pad}."
SOFTMAX_BEFORE_LOSS = "The loss gets probabilities, from a softmax before it. Pass the logits to cross_entropy."
LOSS_WITHOUT_LOG_SOFTMAX = (
    "The loss has no log-softmax over the vocabulary: nll_loss gets raw logits, or log_softmax has the wrong `dim`."
)
NEGATED_LOSS = "The loss has the wrong sign: the step lowers the probability of each label."
MISSING_ZERO_GRAD = "zero_grad() is missing: this backward pass adds to gradients that an update has already applied."
EARLY_ZERO_GRAD = (
    "Gradients are discarded before any update reads them. Call zero_grad() once for each optimizer.step(), and not "
    "between backward() and step()."
)
RECREATED_OPTIMIZER = "The optimizer is created again in every step, which resets its state. Create it once."
ZERO_LEARNING_RATE = "The learning rate is 0 in every update. If it warms up from 0, scheduler.step() is missing."
