"""Fake CUDA tensors: CPU tensors whose storage is labeled "cuda" or "cpu", and modes that enforce CUDA's rules."""

import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from parity_tests.cards.runtime import RecordedCall

aten = torch.ops.aten
CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
MATMUL_OPS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.linear, aten.matmul, aten._addmm_activation}
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
CUDA_TENSOR_ATTRIBUTES = {"device": CUDA, "is_cuda": True, "is_cpu": False}

_device_labels = weakref.WeakKeyDictionary()


def get_device_label(tensor):
    """Return "cuda", "cpu", or None for a tensor that torch created internally, which is valid on either device."""
    with torch._C.DisableTorchFunction():
        return _device_labels.get(tensor.untyped_storage())


def set_device_label(tensor, label):
    """Label the storage of `tensor`, and therefore all its views, and return `tensor`."""
    with torch._C.DisableTorchFunction():
        _device_labels[tensor.untyped_storage()] = label
    return tensor


def is_on_gpu(value):
    return torch.is_tensor(value) and get_device_label(value) == "cuda"


def is_cuda_device(value):
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return isinstance(value, str) and "cuda" in value


def to_list(value):
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def collect_tensors(*values):
    """Return the tensors among `values`, including those inside a list or tuple."""
    tensors = []
    for value in values:
        tensors += [element for element in to_list(value) if isinstance(element, torch.Tensor)]
    return tensors


class CudaFunctionMode(TorchFunctionMode):
    """Intercepts the Python-level API: device attributes, tensor factories, and transfers between devices."""

    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in CUDA_TENSOR_ATTRIBUTES and is_on_gpu(args[0]):
                return CUDA_TENSOR_ATTRIBUTES[attribute]
            return function(*args)
        if function is torch.device:
            return function(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._transfer_tensor(function, args, kwargs)
        if name in ("numpy", "__array__", "pin_memory"):
            assert not is_on_gpu(args[0]), f"`{name}` requires a CPU tensor"
            if name == "pin_memory":
                return args[0].clone()
        if name == "tolist" and is_on_gpu(args[0]):
            self.runtime.synchronize("`tolist`")
        if name in ("tensor", "as_tensor", "new_tensor"):
            self.runtime.assert_not_capturing("creating a tensor from host data")
        if is_cuda_device(kwargs.get("device")) or (name == "new_tensor" and is_on_gpu(args[0])):
            kwargs["device"] = CPU
            return set_device_label(function(*args, **kwargs).clone(), "cuda")
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not collect_tensors(*args, *kwargs.values()):  # a factory function
            set_device_label(result, "cpu")
        return result

    def _transfer_tensor(self, function, args, kwargs):
        """Run `Tensor.to` or `Tensor.cpu`. If the device changes, synchronize and return a relabeled copy."""
        tensor, *options = args
        cpu_options = [CPU if is_cuda_device(option) else option for option in options]
        cpu_kwargs = {name: CPU if is_cuda_device(value) else value for name, value in kwargs.items()}
        result = function(tensor, *cpu_options, **cpu_kwargs)

        destination_label = "cpu"
        if function.__name__ == "to":
            candidates = [*options, kwargs.get("device")]
            destinations = [value for value in candidates if isinstance(value, str | torch.device | torch.Tensor)]
            if not destinations:  # only the dtype or the memory format changes
                return result
            if is_cuda_device(destinations[0]) or is_on_gpu(destinations[0]):
                destination_label = "cuda"
        source_label = get_device_label(tensor) or "cpu"
        if source_label == destination_label:
            return result
        self.runtime.synchronize("a copy between the CPU and the GPU")
        return set_device_label(result.clone(), destination_label)


class CudaDispatchMode(TorchDispatchMode):
    """Intercepts ATen operators, to check their inputs' devices, label their outputs, and record them in a capture."""

    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = collect_tensors(*args, *kwargs.values())
            has_gpu_input = any(is_on_gpu(tensor) for tensor in inputs)
            # CUDA operators accept zero-dimensional CPU tensors, so those are not counted.
            has_cpu_input = any(tensor.ndim > 0 and get_device_label(tensor) == "cpu" for tensor in inputs)
            if has_gpu_input:
                self._enforce_cuda_rules(operator, has_cpu_input=has_cpu_input)
            graph = None if torch.Tag.inplace_view in operator.tags else self.runtime.capturing_graph
            if graph and operator._schema.is_mutable:
                graph.save_snapshots(_get_mutated_tensors(operator, args, kwargs))

            result = operator(*args, **kwargs)
            outputs = to_list(result)
            for tensor in collect_tensors(outputs):
                if get_device_label(tensor) is None and (has_gpu_input or has_cpu_input):
                    set_device_label(tensor, "cuda" if has_gpu_input else "cpu")
            if graph:
                graph.calls.append(RecordedCall(operator, args, kwargs, outputs))
                if not operator.is_view and "empty" not in operator.__name__:
                    self.runtime.captured_launch_count += 1
        return result

    def _enforce_cuda_rules(self, operator, *, has_cpu_input):
        if has_cpu_input:
            assert operator is aten.copy_.default, f"{operator} mixes CPU and GPU tensors"
            self.runtime.assert_not_capturing("a copy between the CPU and the GPU")
        if not SYNCHRONIZING_TAGS.isdisjoint(operator.tags):
            self.runtime.synchronize(f"{operator}, which synchronizes with the host,")
        if operator.overloadpacket in MATMUL_OPS:
            self.runtime.use_cublas_workspace()


def _get_mutated_tensors(operator, args, kwargs):
    """Return the tensor arguments that the schema of `operator` declares as written in place."""
    parameters = operator._schema.arguments
    values = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs
    tensors = []
    for parameter in parameters:
        if parameter.alias_info and parameter.alias_info.is_write:
            tensors += collect_tensors(values.get(parameter.name))
    return tensors
