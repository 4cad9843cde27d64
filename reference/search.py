"""Greedy search and beam search (§6.1). There is no key-value cache: each step decodes the whole prefix again."""

import numpy as np

from reference.config import BEGIN, END, Hypothesis, ModelConfig, SearchConfig
from reference.loss import log_softmax
from reference.model import decode, encode, project
from reference.primitives import Bools, Floats, Ints
from reference.weights import Params


def compute_next_log_probs(
    params: Params, config: ModelConfig, prefix: list[int], memory_1SD: Floats, source_1S: Ints, allowed_V: Bools
) -> Floats:
    """Return the log-probability of each token after `prefix`, or −∞ where `allowed_V` is False."""
    target_1T = np.array([[BEGIN, *prefix]])
    states_1TD = decode(params["decoder"], config, target_1T, memory_1SD, source_BS=source_1S)
    logits_11V = project(params["output"], states_1TD[:, -1:])
    log_probs_V = log_softmax(logits_11V[0, 0])
    return np.where(allowed_V, log_probs_V, -np.inf)


def get_allowed_tokens(banned_V: Bools, length: int, length_limit: int) -> Bools:
    """Return a mask of the tokens that may extend a prefix to `length`: those not banned, or only END at the limit."""
    if length == length_limit:
        return np.arange(len(banned_V)) == END
    return ~banned_V


def greedy_search(
    params: Params, config: ModelConfig, source: list[int], banned_V: Bools, search: SearchConfig
) -> Hypothesis:
    """Append the most probable token at every step, until that token is END."""
    source_1S = np.array([source])
    memory_1SD = encode(params["encoder"], config, source_1S)
    length_limit = search.get_length_limit(len(source))
    ids: list[int] = []
    cumulative_log_prob = 0.0
    while END not in ids:
        allowed_V = get_allowed_tokens(banned_V, len(ids) + 1, length_limit)
        log_probs_V = compute_next_log_probs(params, config, ids, memory_1SD, source_1S, allowed_V)
        token = int(log_probs_V.argmax())
        ids.append(token)
        cumulative_log_prob += log_probs_V[token]
    penalty = search.penalty(len(ids), len(source))
    return Hypothesis(cumulative_log_prob / penalty, ids)


def beam_search(
    params: Params, config: ModelConfig, source: list[int], banned_V: Bools, search: SearchConfig
) -> list[Hypothesis]:
    """Keep the `search.beam` most probable prefixes at every step. Return `search.n_best` hypotheses, best first."""
    source_1S = np.array([source])
    memory_1SD = encode(params["encoder"], config, source_1S)
    length_limit = search.get_length_limit(len(source))
    max_penalty = search.penalty(length_limit, len(source))
    live: list[tuple[float, list[int]]] = [(0.0, [])]  # (cumulative log-probability, prefix), best first
    finished: list[Hypothesis] = []
    for length in range(1, length_limit + 1):
        # 1. Extend every live prefix by each of its most probable tokens.
        allowed_V = get_allowed_tokens(banned_V, length, length_limit)
        candidates = []
        for prefix_log_prob, prefix in live:
            log_probs_V = compute_next_log_probs(params, config, prefix, memory_1SD, source_1S, allowed_V)
            top_tokens = np.argsort(-log_probs_V)[: search.beam].tolist()
            for token in top_tokens:
                if allowed_V[token]:
                    candidates.append((prefix_log_prob + log_probs_V[token], [*prefix, token]))

        # 2. Prune the candidates to the beam width.
        top_candidates = sorted(candidates, reverse=True)[: search.beam]

        # 3. Finish the candidates that end with END, and score them with the length penalty. The others stay live.
        live = [(log_prob, ids) for log_prob, ids in top_candidates if ids[-1] != END]
        penalty = search.penalty(length, len(source))
        newly_finished = [Hypothesis(log_prob / penalty, ids) for log_prob, ids in top_candidates if ids[-1] == END]
        finished = sorted(finished + newly_finished, reverse=True)[: search.n_best]

        # 4. Stop when no live prefix can enter the n best. Its log-probability is negative and can only decrease, so
        # dividing it by the maximum penalty gives an upper bound on its score.
        score_upper_bound = live[0][0] / max_penalty if live else -np.inf
        if len(finished) == search.n_best and score_upper_bound <= finished[-1].score:
            break
    return finished
