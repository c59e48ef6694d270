"""What differs between array libraries: making an input dense, making an output, and the stream to run on.

The extension reads dense NumPy arrays and PyTorch tensors by itself, and calls `adapt` for everything else. No library
is imported here: one whose array we were given is loaded already.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ingot._errors import Error, ErrorCode

_DLPACK_HOST_DEVICES = (1, 3)
# From this size glibc takes fresh pages from the system for each array, which can cost more than the run.
_RECYCLED_BYTES_MIN = 32 << 20

_Shape: TypeAlias = tuple[int, ...]
_MakerFor: TypeAlias = Callable[[str, _Shape], Callable[[], Any]]


class Destination(NamedTuple):
    """How one run makes its outputs. The extension reads the members by position (native/caller.h)."""

    maker_for: _MakerFor  # given a type and a shape, a function that makes such an array each time
    stream: int | None = 0  # None for the library's current one, which the extension asks for
    wait: bool = True
    convert: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    reusable: bool = False  # whenever `destination_for` would get the same type of array and device


def _is_numpys(name: str) -> bool:
    return name != "bfloat16" and not name.startswith(("float8", "float4")) and not name.endswith(("int4", "int2"))


def numpy_dtype(name: str) -> np.dtype[Any]:
    if _is_numpys(name):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        message = f"NumPy has no {name} of its own; run `pip install ml_dtypes`, or pass PyTorch tensors"
        raise Error(message, ErrorCode.UNSUPPORTED) from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def _belongs_to(value: object, library: str, type_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), type_name, ()))


def _check_dtype(name: str, found: str, expected: str) -> None:
    if found != expected:
        raise Error(f"input '{name}' is {found}, but the engine takes {expected}; convert it")


def _adapt_torch(name: str, tensor: Any, dtype: str) -> object:
    _check_dtype(name, str(tensor.dtype).removeprefix("torch."), dtype)
    if tensor.device.type not in ("cpu", "cuda"):
        raise Error(f"input '{name}' is on the device '{tensor.device}'; move it to the CPU or a CUDA device")
    tensor = tensor.detach().to_dense().resolve_neg().contiguous()
    if tensor.data_ptr() % tensor.element_size():
        tensor = tensor.clone()
    return sys.modules["torch"].utils.dlpack.to_dlpack(tensor)


def _to_numpy(name: str, value: Any, dtype: str) -> np.ndarray[Any, Any]:
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    if isinstance(value, np.generic) or not isinstance(value, int | float | list | tuple):
        return np.asarray(value)
    try:  # Python's numbers have no width of their own, so they take the input's.
        array = np.asarray(value)
        fits = array.dtype.kind in ("biuf" if "float" in dtype else "b" if dtype == "bool" else "biu")
        return np.asarray(value, numpy_dtype(dtype)) if fits or not array.size else array
    except (OverflowError, ValueError) as error:
        raise Error(f"input '{name}' cannot be read as an array of {dtype}: {error}") from None


def adapt(name: str, value: Any, dtype: str) -> object:
    """Returns `value` as a dense buffer or DLPack capsule, copying it only if it is not dense."""
    if _belongs_to(value, "torch", "Tensor"):
        return _adapt_torch(name, value, dtype)
    if _belongs_to(value, "cupy", "ndarray"):
        _check_dtype(name, value.dtype.name, dtype)
        return (value if value.flags.c_contiguous else value.copy(order="C")).__dlpack__(stream=-1)
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        return value.__dlpack__()  # which makes the default stream wait for the array
    array = _to_numpy(name, value, dtype)
    _check_dtype(name, type(value).__name__ if array.dtype == object else array.dtype.name, dtype)
    array = np.require(array, numpy_dtype(dtype), ["C_CONTIGUOUS", "ALIGNED"])
    return array if _is_numpys(dtype) else array.view(f"u{array.itemsize}")


def check_writable(name: str, value: Any, dtype: str) -> None:
    """Refuses an array for an output unless `adapt` would leave it where it is."""
    if _belongs_to(value, "torch", "Tensor"):
        is_plain = not (value.is_sparse or value.is_neg() or value.requires_grad)
        fits = is_plain and value.is_contiguous() and value.data_ptr() % value.element_size() == 0
    elif isinstance(value, np.ndarray):
        fits = value.flags.carray and value.dtype.isnative
    else:
        fits = _belongs_to(value, "cupy", "ndarray") and value.flags.c_contiguous
    if not fits or str(value.dtype).removeprefix("torch.") != dtype:
        raise Error(f"output '{name}' needs a contiguous, writable array of {dtype}, from NumPy, PyTorch or CuPy")


def host_weight(name: str, value: Any) -> tuple[str, object, bool]:
    """What the extension's `refit` takes for one weight."""
    if _belongs_to(value, "torch", "Tensor"):
        return name, _adapt_torch(name, value.cpu(), str(value.dtype).removeprefix("torch.")), False
    array = np.asarray(value.get() if _belongs_to(value, "cupy", "ndarray") else value)
    array = np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED"])
    is_bfloat16 = array.dtype.name == "bfloat16"
    return name, array.view(np.uint16) if is_bfloat16 else array, is_bfloat16


class _Recycler:
    """Makes arrays in the memory of one of the last two, once neither it nor any view of it is alive."""

    def __init__(self, shape: _Shape, dtype: np.dtype[Any]) -> None:
        self._shape, self._dtype = shape, dtype
        self._lent: list[tuple[memoryview, weakref.ref[np.ndarray[Any, Any]]]] = []

    def __call__(self) -> np.ndarray[Any, Any]:
        free = next((at for at, (_, user) in enumerate(self._lent) if user() is None), None)
        size_bytes = math.prod(self._shape) * self._dtype.itemsize
        memory = np.empty(size_bytes, np.uint8).data if free is None else self._lent.pop(free)[0]
        flat = np.frombuffer(memory, self._dtype)  # the base of every view, as its own base is no array
        self._lent = [*self._lent[-1:], (memory, weakref.ref(flat))]
        return flat.reshape(self._shape)


def _numpy_maker(name: str, shape: _Shape) -> Callable[[], Any]:
    dtype = numpy_dtype(name)
    is_large = math.prod(shape) * dtype.itemsize >= _RECYCLED_BYTES_MIN
    return _Recycler(shape, dtype) if is_large else functools.partial(np.empty, shape, dtype)


_NUMPY = Destination(_numpy_maker, reusable=True)


def _dense_strides(shape: _Shape) -> _Shape:
    strides = [1] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def _direct_allocator(torch: Any, device: Any) -> Callable[[_Shape, _Shape, Any], Any] | None:
    """What `torch.compile`'s own code allocates with, in under half the time of `torch.empty`.

    It is private, so a sample is checked first. It takes no device index, which rules it out among several GPUs.
    """
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        return None
    try:
        allocate: Callable[..., Any] = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
        sample = allocate((2, 3), (3, 1), torch.int16)
        found = (type(sample), sample.device, sample.dtype, sample.shape, sample.stride())
    except (AttributeError, TypeError, RuntimeError):
        return None
    return allocate if found == (torch.Tensor, device, torch.int16, (2, 3), (3, 1)) else None


@functools.cache
def _torch_makers(cuda_device: int) -> _MakerFor:
    torch = sys.modules["torch"]
    device = torch.device("cpu" if cuda_device < 0 else f"cuda:{cuda_device}")
    if allocate := _direct_allocator(torch, device):
        return lambda dtype, shape: functools.partial(allocate, shape, _dense_strides(shape), getattr(torch, dtype))
    # PyTorch parses the shape in half the time when it is named.
    return lambda dtype, shape: functools.partial(torch.empty, size=shape, dtype=getattr(torch, dtype), device=device)


def _torch_destination(cuda_device: int, tells_stream: bool) -> Destination:
    makers = _torch_makers(cuda_device)
    if cuda_device < 0:
        return Destination(makers, reusable=True)
    if tells_stream:
        return Destination(makers, stream=None, wait=False, reusable=True)
    return Destination(makers, sys.modules["torch"].cuda.current_stream(cuda_device).cuda_stream, wait=False)


def _cupy_destination(device: Any) -> Destination:
    cupy = sys.modules["cupy"]

    def make(dtype: str, shape: _Shape) -> Any:
        with device:
            return cupy.empty(shape, numpy_dtype(dtype))

    with device:
        stream = cupy.cuda.get_current_stream().ptr
    return Destination(lambda dtype, shape: lambda: make(dtype, shape), stream, wait=False)


def _array_api_destination(library: Any, device: Any, on_gpu: bool) -> Destination:
    if on_gpu:  # JAX and its like hide their streams, so the run ends before they see its outputs.
        return Destination(
            lambda dtype, shape: lambda: library.empty(shape, dtype=getattr(library, dtype), device=device)
        )
    return Destination(
        _NUMPY.maker_for,
        convert=lambda outputs: {name: library.asarray(x, device=device) for name, x in outputs.items()},
    )


def destination_for(like: Any, cuda_device: int, tells_stream: bool) -> Destination:
    """Outputs of the library and on the device of `like`; NumPy arrays when it is of no library that we can ask."""
    if _belongs_to(like, "torch", "Tensor"):
        return _torch_destination(cuda_device, tells_stream)
    if _belongs_to(like, "cupy", "ndarray"):
        return _cupy_destination(like.device)
    if isinstance(like, np.ndarray | np.generic) or not hasattr(like, "__array_namespace__"):
        return _NUMPY
    return _array_api_destination(like.__array_namespace__(), like.device, cuda_device >= 0)
