"""One training step. The host only queues its work on the device, and reads no result back."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from reference.batch import Batch, BatchShape
from reference.config import PAD, ModelConfig
from reference.recipe import Recipe
from reference.weights import nest
from torch_impl.devices.compiler import compile_function
from torch_impl.devices.graphs import create_graph_pool
from torch_impl.devices.throttle import StepThrottle
from torch_impl.kernels import build_operations, select_supported_kernels
from torch_impl.model.attention import SDPA_BACKENDS
from torch_impl.model.model import compute_token_losses
from torch_impl.model.primitives import Compiler, skip_compilation
from torch_impl.training.dropout import DropoutMasks
from torch_impl.training.optimizer import Optimizer, compute_learning_rate_factor
from torch_impl.training.parameters import FlatParameters

WARM_UP_SEED = [2**63]  # differs from the dropout seed of every training step


class BatchTensors:
    """The static input and output tensors for micro-batches of one shape."""

    def __init__(self, config: ModelConfig, batch: Batch, master: torch.Tensor) -> None:
        # The embedding's backward pass radix-sorts its ids, which is faster for int32.
        self.source_BS = master.new_zeros(batch.source_BS.shape, dtype=torch.int32)
        self.target_BT = master.new_zeros(batch.target_BT.shape, dtype=torch.int32)
        self.labels_BT = master.new_zeros(batch.labels_BT.shape, dtype=torch.int64)
        self.masks = DropoutMasks(config, batch.shape, master.device)
        self.losses_BT = master.new_zeros(batch.labels_BT.shape)

    def copy_ids(self, batch: Batch) -> None:
        """Copy the token ids of `batch` into the static tensors, asynchronously on a GPU."""
        for static_ids, array in zip((self.source_BS, self.target_BT, self.labels_BT), batch, strict=True):
            ids = torch.from_numpy(array)
            if static_ids.is_cuda:
                ids = ids.to(static_ids.dtype).pin_memory()
            static_ids.copy_(ids, non_blocking=True)


class TrainStep:
    """The forward pass, backward pass and optimizer update, replayed as CUDA graphs on a GPU.

    `recipe.precision` and `recipe.compile` must not be "auto". `default_shape` is the most frequent micro-batch shape.
    `kernels` names the Triton kernels to use wherever they support the shape.
    """

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        weights: Mapping[str, np.ndarray],
        device: torch.device,
        default_shape: BatchShape,
        kernels: Sequence[str] = (),
    ) -> None:
        self.config = config
        self.recipe = recipe
        self.device = device
        self.default_shape = default_shape
        self.kernels = kernels
        self.compiler = compile_function if recipe.compile == "always" else skip_compilation
        self.parameters = FlatParameters(
            config,
            weights,
            device,
            precision=recipe.precision,
            accumulates_gradients=recipe.accumulation > 1 or torch.distributed.is_initialized(),
        )
        self.optimizer = Optimizer(self.parameters, recipe, self.compiler)
        # The loss and the target token count, summed over steps until `ProgressLogger` reads and zeroes them.
        self.loss_and_tokens = self.parameters.master.new_zeros(2, dtype=torch.float64)
        self._tensors_by_shape: dict[BatchShape, BatchTensors] = {}
        self._graph_pool = create_graph_pool(device)
        self._throttle = StepThrottle(device)
        self._warmed_up_keys: set[Hashable] = set()
        self._replays: dict[Hashable, Callable[[], None]] = {}

    def accumulate(self, batch: Batch, seed: list[int]) -> BatchTensors:
        """Add the gradient of the summed loss of `batch` to `parameters.gradient`, with dropout masks from `seed`."""
        if batch.shape not in self._tensors_by_shape:
            self._tensors_by_shape[batch.shape] = BatchTensors(self.config, batch, self.parameters.master)
        tensors = self._tensors_by_shape[batch.shape]
        tensors.copy_ids(batch)
        tensors.masks.sample(seed)
        self._run_or_replay(batch.shape, lambda: self._forward_and_backward(tensors, batch.shape))
        return tensors

    def update(self, step_number: int, fraction_done: float) -> None:
        """Update the weights with the mean gradient over all tokens accumulated since the last update."""
        self.loss_and_tokens += self.parameters.loss_and_tokens
        factor = compute_learning_rate_factor(
            step_number, fraction_done, self.recipe.warmup_steps, self.recipe.decay_fraction
        )
        self.optimizer.learning_rate.fill_(self.recipe.learning_rate * factor)
        self._run_or_replay("update", self.optimizer.update)
        self._throttle.end_step()

    def warm_up(self, batches: list[Batch]) -> None:
        """Compile, allocate and capture graphs for the shapes of `batches`, then zero the gradient."""
        for batch in batches:
            self.accumulate(batch, WARM_UP_SEED)
        # Capture only after every shape has run eagerly, so that no eager run needs memory on top of the graphs' pool.
        if self._graph_pool:
            for batch in batches:
                self.accumulate(batch, WARM_UP_SEED)
        self.parameters.gradient.zero_()
        self.parameters.loss_and_tokens.zero_()

    def warm_up_update(self) -> None:
        """Compile the optimizer and allocate its memory, by an update with learning rate 0. Its state is restored."""
        saved_state = {name: tensor.clone() for name, tensor in self.optimizer.state.items()}
        self.optimizer.learning_rate.zero_()
        self._run_or_replay("update", self.optimizer.update)
        for name, tensor in saved_state.items():
            self.optimizer.state[name].copy_(tensor)

    def _run_or_replay(self, key: Hashable, function: Callable[[], None]) -> None:
        """Call `function`. On a GPU, the first call for `key` is eager, and later calls replay a CUDA graph."""
        if self._graph_pool is None:
            function()
        elif key not in self._warmed_up_keys:
            self._warmed_up_keys.add(key)
            self._graph_pool.warm_up(function)
        else:
            if key not in self._replays:
                torch.cuda.empty_cache()  # a graph's pool cannot reuse the cached blocks of the eager run
                self._replays[key] = self._graph_pool.capture(function)
            self._replays[key]()

    def _select_compiler(self, shape: BatchShape) -> Compiler:
        """Return the compiler for `shape`. Only the two most frequent row lengths justify the compilation time."""
        if self.kernels:  # torch.compile cannot trace into them
            return skip_compilation
        frequent_lengths = (self.default_shape[1:], self.default_shape.with_doubled_length()[1:])
        return self.compiler if shape[1:] in frequent_lengths else skip_compilation

    def _forward_and_backward(self, tensors: BatchTensors, shape: BatchShape) -> None:
        parameters = self.parameters
        row_length = max(shape.source_length, shape.target_length)
        kernels = select_supported_kernels(self.kernels, self.device, self.config, row_length)
        ops = build_operations(kernels)._replace(compiler=self._select_compiler(shape))
        flat_params = parameters.leaves | tensors.masks.by_name
        for kernel in kernels:
            flat_params |= kernel.get_weight_views(self.config, parameters.leaves, shape.rows * row_length)

        # On Ampere and later, fused SDPA emulates float32 matmuls in lower precision, which degrades the gradients.
        with sdpa_kernel(SDPBackend.MATH if self.recipe.precision == "float32" else SDPA_BACKENDS):
            losses_BT = compute_token_losses(
                nest(flat_params),
                self.config,
                tensors.source_BS,
                tensors.target_BT,
                labels_BT=tensors.labels_BT,
                smoothing=self.recipe.smoothing,
                ops=ops,
            )
        loss_sum = losses_BT.sum()
        loss_scale = self.optimizer.loss_scale.scale if self.optimizer.loss_scale else None
        gradients = torch.autograd.grad(loss_sum, list(parameters.leaves.values()), grad_outputs=loss_scale)
        torch._foreach_add_(parameters.leaf_gradients, gradients)

        token_count = (tensors.labels_BT != PAD).sum(dtype=loss_sum.dtype)
        parameters.loss_and_tokens += torch.stack([loss_sum.detach(), token_count])
        tensors.losses_BT.copy_(losses_BT.detach())
