"""The `torch.compile` back end "ingot", which PyTorch finds by its entry point.

Dynamo's guards decide when a graph is valid. AOTAutograd makes it functional and decomposes it to core ATen. Each set
of sizes then gets a program of engines, with PyTorch between them. Those engines borrow the weights, and
read them where they lie on every call.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from functorch.compile import make_boxed_func  # type: ignore[import-untyped]
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from ingot import _options
from ingot._errors import Error
from ingot.torch._backend.attention import keep_masked_attention_whole
from ingot.torch._backend.operators import decompositions
from ingot.torch._backend.programs import Programs
from ingot.torch._backend.resizing import resize_in_two_passes
from ingot.torch._backend.simplify import upsample_without_widening
from ingot.torch._backend.tracing import compare_tensors_with_text
from ingot.torch._backend.weights import mark_weights

compare_tensors_with_text()  # PyTorch imports this package before it traces

_DECIDED_BY_PYTORCH = ("arch", "borrow", "io_type", "optional", "pad", "refittable", "shape", "shapes")


def _needs_gradients(module: fx.GraphModule) -> bool:
    results = module.graph.output_node().all_input_nodes
    return any(getattr(node.meta.get("example_value"), "requires_grad", False) for node in results)


def _warn_of_gradients() -> None:
    _options.report(
        _options.WARNING,
        "this call needs gradients, so it runs in PyTorch; call the model under torch.no_grad() to run it on Ingot",
    )


def _train_in_pytorch(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    _warn_of_gradients()
    return make_boxed_func(module.forward)


def _infer(options: Mapping[str, Any], module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    mark_weights(module.graph)
    upsample_without_widening(module.graph)
    return make_boxed_func(Programs(module, options).run)


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `ingot.build`. `mode` changes nothing: engines are tuned, and replay CUDA graphs."""
    options = {key.replace("-", "_"): value for key, value in (options or {}).items()}
    if refused := [key for key in _DECIDED_BY_PYTORCH if key in options]:
        raise Error(f"under torch.compile, the tensors of each call decide '{refused[0]}'; leave that option out")
    if _needs_gradients(module):
        _warn_of_gradients()
        return module.forward
    resize_in_two_passes(module)
    keep_masked_attention_whole(module)
    compiler = aot_autograd(
        fw_compiler=_train_in_pytorch,
        inference_compiler=functools.partial(_infer, options),
        decompositions=decompositions(),
        keep_inference_input_mutations=False,
    )
    return compiler(module, example_inputs)
