"""The extension module: a close wrapping of ingot.h, private to this package."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

from ingot._arrays import Destination

_Adapt: TypeAlias = Callable[[str, Any, str], object]
_Allocate: TypeAlias = Callable[[str, str, tuple[int, ...]], int]
_DestinationFor: TypeAlias = Callable[[Any, int, bool], Destination]
_InOrder: TypeAlias = Callable[[Any], tuple[Any, ...]]
_Samples: TypeAlias = tuple[tuple[tuple[str, object, bool], ...], ...]

version: str

def doctor() -> str: ...
def describe_model(data: bytes | None, path: bytes, /) -> str: ...
def merge_caches(first: bytes, second: bytes, /) -> bytes: ...
def pack(model: bytes, output: bytes, settings: list[tuple[str, bytes]], /) -> str: ...
def open_engine(
    build: bool,
    data: bytes | bytearray | memoryview | None,
    path: bytes,
    settings: list[tuple[str, bytes]],
    ranges: list[tuple[str, Sequence[int], Sequence[int], Sequence[int]]],
    log: Callable[[int, str], object],
    progress: Callable[[str, int, int], object] | None,
    operators: tuple[tuple[str, str, bool, bool, object], ...] = ...,
    samples: _Samples = ...,
    max_error: float = ...,
    /,
) -> Engine: ...
def calibrate(
    data: bytes | None,
    path: bytes,
    settings: list[tuple[str, bytes]],
    log: Callable[[int, str], object],
    progress: Callable[[str, int, int], object] | None,
    samples: _Samples,
    /,
) -> str: ...

@final
class Engine:
    def run(
        self,
        inputs: object,
        in_order: _InOrder,
        adapt: _Adapt,
        destination_for: _DestinationFor,
        outputs: dict[str, Any] | None,
        /,
    ) -> dict[str, Any]:
        """Binds the arrays, and returns the outputs in graph order: those of `outputs`, which are dense, or fresh ones.

        `destination_for` gets the input whose kind the outputs take, its CUDA device or -1, and whether the
        extension can ask its library for the current stream.
        """
    def run_tiled(
        self, inputs: tuple[Any, ...], height: int, width: int, adapt: _Adapt, destination_for: _DestinationFor, /
    ) -> dict[str, Any]:
        """With both sizes 0, the library chooses."""
    def converter(
        self,
        tensor: int,
        decodes: bool,
        shape: Sequence[int],
        pixel_bits: int,
        mean: Sequence[float],
        std: Sequence[float],
        bgr: bool,
        device: str,
        /,
    ) -> Engine:
        """An engine between pixels and that tensor, whose own input has `shape`. The sequences have four numbers."""
    def profile(
        self, inputs: object, in_order: _InOrder, adapt: _Adapt, destination_for: _DestinationFor, outputs: None, /
    ) -> str: ...
    def synchronize(self) -> None: ...
    def memory_bytes(self) -> int: ...
    def refit(self, weights: tuple[tuple[str, object, bool], ...], /) -> Engine:
        """Each weight is a name, a dense array on the host, and whether that holds the bits of bfloat16."""
    def save(self, path: bytes, /) -> None: ...
    def write(self, write: Callable[[memoryview], object], /) -> None:
        """Each view is valid only during its call."""
    def describe(self) -> str: ...
    def counts(self) -> tuple[int, int, int]:
        """Inputs, outputs and ranges."""
    def cuda_device(self) -> int: ...
    def tensor(self, index: int, /) -> tuple[str, str, tuple[int, ...] | None]: ...
    def decides_shape(self, index: int, /) -> bool: ...
    def is_optional(self, index: int, /) -> bool: ...
    def range_shape(self, range_index: int, index: int, bound: int, /) -> tuple[int, ...] | None: ...
    def create_context(self) -> Context: ...

@final
class Context:
    def enqueue(self, stream: int, wait: bool, allocate: _Allocate, /) -> None:
        """`allocate(name, dtype, shape)` gives an address for each output that has none."""
    def set_shape(self, name: str, shape: Sequence[int], /) -> None: ...
    def set_address(self, name: str, address: int, on_device: bool, /) -> None: ...
    def get_shape(self, name: str, /) -> tuple[int, ...] | None: ...
