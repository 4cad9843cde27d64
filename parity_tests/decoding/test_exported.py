"""The exported decoder in ONNX Runtime, compared with the oracle."""

import json

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from parity_tests.decoding.onnx_support import BUNDLED_CONFIG, CUSTOM_CONFIG
from parity_tests.pipeline.command_line import run_twinformer
from parity_tests.strategies import cases, searches
from reference import search as oracle
from reference.config import END, SearchConfig
from reference.errors import ParityError
from reference.weights import nest
from torch_impl.decoding.exported.initializers import add_initializers
from torch_impl.decoding.exported.store import find_export
from torch_impl.decoding.search import beam_search
from torch_impl.devices.int8 import quantize_weights
from torch_impl.parity.cases import Case
from torch_impl.parity.compare import assert_within_tolerance
from torch_impl.parity.decoding import compare_cache, compare_exported, compare_hypothesis_scores, sample_banned_tokens
from torch_impl.training.presets import PRESETS

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
from torch_impl.decoding.exported import sessions  # noqa: E402
from torch_impl.export.onnx_tracing import export_graphs  # noqa: E402
from torch_impl.parity import exporting  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")  # raised inside torch's exporter


def with_vocab_size(vocab_size, config=BUNDLED_CONFIG):
    return config.with_overrides({"vocab_size": vocab_size})


def build_int8_decoder(case, graphs=None):
    graphs = graphs or find_export(case.config)
    return sessions.build_onnx_decoder(graphs, quantize_weights(case.config, case.weights))


def run_int8_search(case, search, graphs=None):
    return beam_search(build_int8_decoder(case, graphs), case.sources, sample_banned_tokens(case), search)


def count_nodes(model, op_type):
    return sum(node.op_type == op_type for node in onnx.load_from_string(model).graph.node)


def test_every_rope_rotation_is_fused_into_one_node():
    graphs = find_export(BUNDLED_CONFIG)
    assert count_nodes(graphs.encode_source, "RotaryEmbedding") == 2 * BUNDLED_CONFIG.encoder_layers
    assert count_nodes(graphs.decode_step, "RotaryEmbedding") == 2 * BUNDLED_CONFIG.decoder_layers


def test_onnx_parses_the_added_initializers_and_unused_weights_are_omitted():
    weights = {"matrix": np.arange(600).astype(np.int8).reshape(3, 200).T, "scales": np.ones(3, np.float32)}
    node = onnx.helper.make_node("Mul", inputs=list(weights), outputs=["product"])
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "graph", inputs=[], outputs=[]))
    serialized = add_initializers(model.SerializeToString(), weights | {"unused": np.ones(1, np.float32)})
    initializers = onnx.load_from_string(serialized).graph.initializer
    assert [tensor.name for tensor in initializers] == list(weights)
    for tensor in initializers:
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(tensor), weights[tensor.name], strict=True)


@pytest.mark.slow
def test_shipped_export_matches_a_fresh_export():
    """This compares results and not bytes, because another version of the exporter may serialize differently."""
    case = Case(with_vocab_size(300), ((9, 1), (1, 1), (5, 1)))
    search = SearchConfig(n_best=4)
    assert run_int8_search(case, search) == run_int8_search(case, search, graphs=export_graphs(BUNDLED_CONFIG))


@pytest.mark.parametrize(("preset", "vocab_size"), [("small", 83), ("tiny", 1200)])
def test_shipped_export_is_within_tolerance_for_any_vocab_size(preset, vocab_size):
    case = Case(with_vocab_size(vocab_size, PRESETS[preset].model), ((30, 20), (2, 25), (9, 1)))
    assert_within_tolerance(compare_exported(case))


@pytest.mark.parametrize("beam", [1, 9])
def test_shipped_export_accepts_any_beam_size_and_a_single_one_token_source(beam):
    case = Case(with_vocab_size(200), ((1, 40),))
    decoder = build_int8_decoder(case)
    assert_within_tolerance(compare_cache(case, torch.device("cpu"), "int8", beam=beam, decoder=decoder))


def test_upcast_int8_operands_give_the_same_scores(monkeypatch):
    """A processor without VNNI uses the upcast operands."""
    case = Case(with_vocab_size(200), ((9, 1), (4, 1)))
    search = SearchConfig(limit_ratio=0, limit_extra=4)
    expected = run_int8_search(case, search)
    monkeypatch.setattr(sessions, "_is_int8_matmul_saturating", lambda int8_matmul: True)
    assert run_int8_search(case, search) == expected


def test_score_comparison_detects_a_wrongly_reordered_beam():
    case = Case(with_vocab_size(200), ((3, 1), (5, 1)) * 4)
    decoder = build_int8_decoder(case)

    def decode_with_reversed_ancestors(beams, constraints, key_values):
        next_beams = decoder.decode_step(beams, constraints, key_values)
        return next_beams._replace(is_ancestor_BWS=next_beams.is_ancestor_BWS[:, ::-1].copy())

    faulty_decoder = decoder._replace(decode_step=decode_with_reversed_ancestors)
    comparison = compare_hypothesis_scores(case, SearchConfig(n_best=4), faulty_decoder, precision="int8")
    with pytest.raises(ParityError, match="the search's scores"):
        assert_within_tolerance([comparison])


def test_export_that_differs_from_the_oracle_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "export_graphs", lambda config: find_export(BUNDLED_CONFIG))
    with pytest.raises(SystemExit, match="ParityError: the cached decoder's output differs"):
        exporting.main([json.dumps({"scale_embeddings": False}), str(tmp_path / "export.zip")])
    assert not list(tmp_path.iterdir())


def test_check_command_covers_the_bundled_export():
    assert "ok       exported decoding and search" in run_twinformer("check", "--device=cpu").out


@pytest.fixture(scope="module")
def float32_graphs():
    return export_graphs(CUSTOM_CONFIG, quantize=False)


custom_configs = st.builds(with_vocab_size, st.integers(5, 400), st.just(CUSTOM_CONFIG))


@pytest.mark.slow
@example(case=Case(with_vocab_size(400, CUSTOM_CONFIG), ((2, 1), (9, 1), (5, 1))), search=SearchConfig(n_best=4))
@example(case=Case(with_vocab_size(6, CUSTOM_CONFIG), ((3, 1),)), search=SearchConfig(beam=8, n_best=2))
@given(case=cases(custom_configs, weight_scale=(2.0,)), search=searches())
def test_float32_export_finds_the_oracles_hypotheses(float32_graphs, case, search):
    weights = {name: weight.astype("float32") for name, weight in case.weights.items()}
    banned_V = sample_banned_tokens(case)
    results = beam_search(sessions.build_onnx_decoder(float32_graphs, weights), case.sources, banned_V, search)
    for source, actual in zip(case.sources, results, strict=True):
        expected = oracle.beam_search(nest(case.weights), case.config, source, banned_V, search)
        assert [ids for _, ids in actual] == [ids for _, ids in expected]
        expected_scores = [score for score, _ in expected]
        assert [score for score, _ in actual] == pytest.approx(expected_scores, rel=1e-4, abs=1e-5)


def test_int8_scores_are_the_same_alone_and_in_an_unpadded_batch():
    """This holds because every row is quantized with a separate scale."""
    case = Case(with_vocab_size(200), ((6, 1),) * 5)
    search = SearchConfig(limit_ratio=0, limit_extra=3)
    decoder = build_int8_decoder(case)
    banned_V = sample_banned_tokens(case)
    batched = beam_search(decoder, case.sources, banned_V, search)
    assert batched == [beam_search(decoder, [source], banned_V, search)[0] for source in case.sources]
    assert all(best.ids[-1] == END for [best] in batched)
