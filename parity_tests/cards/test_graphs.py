"""`CudaGraphPool` on a simulated GPU, and tests that the simulator rejects the operations that a real GPU would."""

import gc

import pytest
import torch

from parity_tests.cards.gpu_specs import GPU_SPECS
from parity_tests.cards.simulation import simulate_gpu
from reference.batch import BatchShape
from reference.config import ModelConfig, SearchConfig
from reference.recipe import Recipe
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.devices.graphs import CudaGraphPool
from torch_impl.kernels import KERNEL_NAMES
from torch_impl.parity.cases import Case
from torch_impl.parity.compare import assert_within_tolerance
from torch_impl.parity.decoding import compare_search
from torch_impl.parity.optimizer import compare_optimizer
from torch_impl.parity.training import compare_step
from torch_impl.training.distributed import ProcessGroup
from torch_impl.training.loop import train_step
from torch_impl.training.packing import BatchSampler
from torch_impl.training.step import TrainStep

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the simulator requires a machine without a GPU")
CUDA = torch.device("cuda")
CASE = Case(ModelConfig(vocab_size=40, width=8, ffn_width=6, encoder_layers=1), lengths=((2, 4), (9, 1), (5, 3)))
SHAPE = BatchShape(2, 16, 8)
FLOAT64_RECIPE = Recipe(precision="float64", compile="never")


@pytest.fixture
def runtime():
    with simulate_gpu(GPU_SPECS["h100"]) as runtime:
        yield runtime


def test_replayed_training_step_matches_the_oracle(runtime):
    assert_within_tolerance(compare_step(CASE, FLOAT64_RECIPE, CUDA, SHAPE))
    assert runtime.replay_count == 2


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_replayed_optimizer_updates_match_the_oracle(optimizer, runtime):
    recipe = FLOAT64_RECIPE.with_overrides({"optimizer": optimizer})
    assert_within_tolerance(compare_optimizer(CASE, recipe, CUDA))
    assert runtime.replay_count == 3


def test_replayed_search_matches_the_oracle_as_the_cache_grows_and_the_batch_shrinks(runtime):
    search = SearchConfig(beam=3, n_best=3, limit_ratio=4.0, penalty_ratio=9.0)
    assert_within_tolerance(compare_search(CASE, search, CUDA))
    assert runtime.replay_count > 16


def test_gpu_queue_is_limited_to_three_steps(runtime):
    step = TrainStep(CASE.config, FLOAT64_RECIPE, CASE.weights, CUDA, SHAPE)
    sampler = BatchSampler(TokenPairs.from_sequences(CASE.sequences), SHAPE)
    for step_number in range(1, 9):
        train_step(step, sampler, sampler.get_plan(0), step_number, 0.0, ProcessGroup())
    graphs_per_step = 2
    assert runtime.replay_count == 7 * graphs_per_step  # the first step is the eager warm-up
    assert runtime.max_queued_replays == 3 * graphs_per_step


def test_fused_kernels_bound_the_launch_count_of_a_step(runtime):
    pytest.importorskip("triton")
    case = Case(ModelConfig(vocab_size=40, width=32, heads=1, ffn_width=8), CASE.lengths)  # as deep as `small`
    shape = BatchShape(1, 16, 8)
    step = TrainStep(case.config, Recipe(precision="bfloat16"), case.weights, CUDA, shape, kernels=KERNEL_NAMES)
    sampler = BatchSampler(TokenPairs.from_sequences(case.sequences), shape)
    step.warm_up(sampler.collate(sampler.get_plan(0)))
    assert runtime.captured_launch_count <= 268


def capture_matmul(device):
    matrix = torch.eye(2, device=device)
    pool = CudaGraphPool(device)
    pool.warm_up(lambda: matrix @ matrix)
    return pool.capture(lambda: matrix @ matrix)


def replay_after_destroying_another_graph():
    replay = capture_matmul(CUDA)
    capture_matmul(torch.device("cuda:0"))  # captured on the same stream, and discarded
    gc.collect()
    replay()


def test_destroying_a_graph_does_not_invalidate_another_on_the_same_stream(runtime):
    replay_after_destroying_another_graph()
    assert runtime.replay_count == 1


def test_simulator_detects_use_after_free_if_cublas_workspaces_are_not_cleared(runtime, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
    with pytest.raises(AssertionError, match="workspace that has been freed"):
        replay_after_destroying_another_graph()
    assert runtime.replay_count == 0


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda values: values.sum().item(), "synchronizes with the host"),
        (lambda values: values.nonzero(), "synchronizes with the host"),
        (lambda values: values.tolist(), "not permitted during graph capture"),
        (lambda values: values.cpu(), "not permitted during graph capture"),
        (lambda values: values.new_tensor([1.0]), "from host data"),
        (lambda values: values + torch.ones(2), "mixes CPU and GPU tensors"),
        (lambda values: values.numpy(), "requires a CPU tensor"),
    ],
)
def test_simulator_rejects_invalid_operations_during_capture(operation, message, runtime):
    values = torch.ones(2, device=CUDA)
    with pytest.raises(AssertionError, match=message):
        CudaGraphPool(CUDA).capture(lambda: operation(values))


def test_capture_has_no_side_effects_and_records_python_values_as_constants(runtime):
    counter = torch.zeros(1, device=CUDA)
    increment = 1
    replay = CudaGraphPool(CUDA).capture(lambda: counter.add_(increment))
    increment = 10
    assert counter.item() == 0
    replay()
    assert counter.item() == 1
