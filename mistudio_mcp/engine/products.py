"""Matrix products with frozen weights through oneDNN.

torch's default library on x86, MKL, can be half as fast as oneDNN on those of AMD's CPUs that have AVX-512. On the
others, and on Intel's, it is up to twice as fast.
"""

import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

LEAST_WEIGHTS = 2**16
"""Below this, preparing the kernel costs more than it saves."""

# oneDNN and torch each keep a kernel for up to 1,024 shapes. With ragged batches that grows to most of a gigabyte.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")

_AVAILABLE = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
_FASTER = (
    torch.backends.cpu.get_cpu_capability() == "AVX512" and "Intel" not in torch.cpu.get_capabilities()["cpu_name"]
)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")
    return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradients[0], context.weight.T, None), None, None


def _suits(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        weight.dim() == 2
        and weight.numel() >= LEAST_WEIGHTS
        # With other strides oneDNN takes its reference kernel, which is thousands of times slower.
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and inputs.dim() >= 2
        and inputs.numel() > 0
        and inputs.dtype == weight.dtype == torch.float32
        and not weight.requires_grad
        and (bias is None or (bias.dim() == 1 and bias.is_contiguous() and not bias.requires_grad))
    )


class _ThroughOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operands: Any = None
        if function is linear and len(args) == 3:
            operands = args
        elif function is torch.addmm and len(args) == 3:
            operands = args[1], args[2].T, args[0]
        elif function is Tensor.matmul and args[1].dim() == 2:
            operands = args[0], args[1].T, None
        if operands and not kwargs and _suits(*operands):
            product: Any = _Product.apply if operands[0].requires_grad else _product
            return product(*operands)
        return function(*args, **(kwargs or {}))


def fast_products(device: torch.device) -> AbstractContextManager[object]:
    return _ThroughOneDnn() if _AVAILABLE and _FASTER and device.type == "cpu" else nullcontext()
