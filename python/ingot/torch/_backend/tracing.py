"""Spares Dynamo a graph break that would cut a model into many engines."""

from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, TensorVariable


def _equals(tensor: Any, tracer: Any, other: Any) -> Any:
    """None leaves the comparison to Dynamo."""
    is_text = other.is_python_constant() and type(other.as_python_constant()) is str
    return (
        ConstantVariable.create(False) if is_text and tensor.class_type in (torch.Tensor, torch.nn.Parameter) else None
    )


def compare_tensors_with_text() -> None:
    """PyTorch 2.11 cannot trace `tensor == "text"`, which is False, and by which a model may mark an empty cache."""
    if not hasattr(TensorVariable, "method___eq__"):
        TensorVariable.method___eq__ = _equals  # type: ignore[attr-defined]
