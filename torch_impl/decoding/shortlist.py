"""Decoding over a shortlist: only the tokens that occurred in a model's training targets.

The vocabulary is shared by two languages, so about a third of it may never occur in a translation. The output layer is
the largest matmul of a search step, and those tokens hold only the probability that label smoothing gave them.
"""

import numpy as np

from reference.config import Hypothesis, SearchConfig
from reference.runtime.model_folder import Model
from reference.runtime.tokenizer import ModelTokenizer, map_token_ids
from reference.weights import SHARED_TABLE, get_weight_specs
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.decoding.interface import Decoder
from torch_impl.decoding.search import beam_search

# The shortlist's size is rounded up to a multiple of this, for the matmul kernels and for `build_ban_table`.
SIZE_MULTIPLE = 64


def build_shortlist_mask(data: TokenPairs, tokenizer: ModelTokenizer, initial_model: Model | None) -> np.ndarray | None:
    """Return the shortlist mask of a model that is trained on `data`, starting from `initial_model` if there is one.

    Every ASCII token and byte token of the target vocabulary is included, because the model may copy text that no
    target contained. The result is None if `initial_model` has no shortlist, since its earlier targets are unknown.
    """
    vocab_size = len(tokenizer)
    is_ascii_V = np.array([tokenizer.piece(token_id).isascii() for token_id in range(vocab_size)])
    shortlist_mask_V = data.build_target_token_mask(vocab_size) | is_ascii_V
    if initial_model is not None:
        if initial_model.shortlist_mask_V is None:
            return None
        initial_ids_V = map_token_ids(tokenizer, initial_model.tokenizer)
        shortlist_mask_V |= (initial_ids_V >= 0) & initial_model.shortlist_mask_V[initial_ids_V]
    shortlist_mask_V[tokenizer.target_vocab_size :] = False
    return shortlist_mask_V


class Shortlist:
    """A model's weights, with the shortlisted tokens renumbered to come first and the output layer cut after them."""

    def __init__(self, model: Model) -> None:
        shortlist_mask_V = model.shortlist_mask_V
        if shortlist_mask_V is None:
            shortlist_mask_V = np.ones(model.config.vocab_size, bool)
        self._original_ids_V = np.argsort(~shortlist_mask_V, stable=True)  # indexed by the renumbered id
        self._renumbered_ids_V = np.argsort(self._original_ids_V)  # the inverse permutation
        token_count = np.count_nonzero(shortlist_mask_V)
        output_ids_N = self._original_ids_V[: token_count + -token_count % SIZE_MULTIPLE]
        self._banned_N = model.tokenizer.banned()[output_ids_N]

        # The output layer has fewer rows than the embedding table, so it cannot stay tied to it.
        self.weights = {"output.weight": model.weights[SHARED_TABLE]} | model.weights
        specs = get_weight_specs(model.config.with_overrides({"tied_embeddings": False}))
        for name, weight in self.weights.items():
            if name.startswith("output."):
                self.weights[name] = weight[output_ids_N]
            elif specs[name].role == "table":
                self.weights[name] = weight[self._original_ids_V]

    def beam_search(self, decoder: Decoder, sources: list[list[int]], search: SearchConfig) -> list[list[Hypothesis]]:
        """Search with a `decoder` that was built from `self.weights`. `sources` and the results use original ids."""
        renumbered_sources = [self._renumbered_ids_V[ids].tolist() for ids in sources]
        results = []
        for hypotheses in beam_search(decoder, renumbered_sources, self._banned_N, search):
            results.append([Hypothesis(score, self._original_ids_V[ids].tolist()) for score, ids in hypotheses])
        return results
