"""TensorRT's runtime, engine and execution context."""

import ctypes
import functools
import operator
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np

from ingot import _native
from ingot._engine import Engine, TensorInfo
from ingot._errors import Error, ErrorCode
from ingot.tensorrt._base import Closed, Object
from ingot.tensorrt._logger import ILogger, listener
from ingot.tensorrt._types import (
    DATA_TYPES,
    DataType,
    Dims,
    ExecutionContextAllocationStrategy,
    IHostMemory,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    dtype_name,
    volume,
)

_ALIGNMENT_BYTES = 256


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _is_device_address(address: int) -> bool:
    memory_type_attribute, host_memory = 2, 1
    found = ctypes.c_uint(0)
    failed = _driver().cuPointerGetAttribute(ctypes.byref(found), memory_type_attribute, ctypes.c_uint64(address))
    return not failed and found.value != host_memory


def _is_capturing(stream: int) -> bool:
    state = ctypes.c_int(0)
    return not _driver().cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(state)) and state.value != 0


def is_on_gpu(address: int) -> bool:
    """For a process that may have no driver."""
    try:
        return _is_device_address(address)
    except OSError:
        return False


def read_array(address: int, dtype: DataType, shape: Sequence[int], on_gpu: bool) -> tuple[Any, bool]:
    """A copy on the host, made after the work on the default stream; and whether that holds the bits of bfloat16."""
    array = np.empty(shape, "uint16" if dtype == DataType.BF16 else dtype_name(dtype))
    to, size = ctypes.c_void_p(array.ctypes.data), array.nbytes
    if not on_gpu:
        ctypes.memmove(to, address, size)
    elif code := _driver().cuMemcpyDtoH_v2(to, ctypes.c_uint64(address), ctypes.c_size_t(size)):
        raise Error(f"cannot read {size} bytes of device memory at {address:#x}: CUDA error {code}")
    return array, dtype == DataType.BF16


class IStreamReader(Object):
    def read(self, size: int) -> bytes:
        raise NotImplementedError("a subclass of IStreamReader must define read(size)")


class IOutputAllocator(Object):
    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int | None:
        raise NotImplementedError("a subclass of IOutputAllocator must define reallocate_output or its _async form")

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int | None:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        """Told each output's shape during a run."""


class ICudaEngine(Closed):
    """Contexts own their memory, so the engine asks the script for none."""

    name = ""
    device_memory_size = 0
    device_memory_size_v2 = 0
    streamable_weights_size = 0  # every weight stays on the device
    weight_streaming_budget_v2 = 0

    def __init__(self, native: _native.Engine, logger: ILogger) -> None:
        engine = Engine(native)
        self._native, self._logger = native, logger
        self._on_gpu = engine.device != "cpu"
        self._tensors = engine.inputs + engine.outputs
        self._by_name = {tensor.name: tensor for tensor in self._tensors}
        self._inputs = {tensor.name: native.decides_shape(index) for index, tensor in enumerate(engine.inputs)}
        self._ranges = engine.ranges
        self._contexts: weakref.WeakSet[IExecutionContext] = weakref.WeakSet()
        self._refittable = bool(engine.describe()["refittable"])
        self._captured = False  # watched only if it is refittable

    @property
    def refittable(self) -> bool:
        return self._refittable

    @property
    def num_io_tensors(self) -> int:
        return len(self._tensors)

    @property
    def num_optimization_profiles(self) -> int:
        return max(len(self._ranges), 1)

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[str]:
        return (tensor.name for tensor in self._tensors)

    def __getitem__(self, index: int) -> str:
        return self._tensors[index].name

    def get_tensor_name(self, index: int) -> str:
        return self[index]

    def get_tensor_mode(self, name: str) -> TensorIOMode:
        if name not in self._by_name:
            return TensorIOMode.NONE
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name: str) -> DataType:
        return DATA_TYPES[self._tensor(name).dtype]

    def get_tensor_shape(self, name: str) -> Dims:
        shape = self._tensor(name).shape
        return Dims((-1,) if shape is None else shape)

    def get_tensor_profile_shape(self, name: str, profile_index: int) -> list[Dims]:
        shape = self.get_tensor_shape(name)
        bounds = self._ranges[profile_index].get(name) if self._ranges else None
        return [Dims(shape if bound is None else bound) for bound in bounds or [None] * 3]

    def get_tensor_format(self, name: str, profile_index: int = 0) -> TensorFormat:
        self._tensor(name)
        return TensorFormat.LINEAR

    def get_tensor_location(self, name: str) -> TensorLocation:
        return TensorLocation.DEVICE if self._on_gpu and not self.is_shape_inference_io(name) else TensorLocation.HOST

    def is_shape_inference_io(self, name: str) -> bool:
        return self._inputs.get(self._tensor(name).name, False)

    # TensorRT 8 called a tensor a binding, and took its name or its number. Scripts such as Ultralytics' take
    # `num_bindings` as the sign of that version, and then use these names alone.

    @property
    def num_bindings(self) -> int:
        return len(self)

    def get_binding_name(self, index: int) -> str:
        return self[index]

    def get_binding_index(self, name: str) -> int:
        return list(self).index(name) if name in self._by_name else -1

    def get_binding_shape(self, binding: int | str) -> Dims:
        return self.get_tensor_shape(self._named(binding))

    def get_binding_dtype(self, binding: int | str) -> DataType:
        return self.get_tensor_dtype(self._named(binding))

    def binding_is_input(self, binding: int | str) -> bool:
        return self._named(binding) in self._inputs

    def get_profile_shape(self, profile_index: int, binding: int | str) -> list[Dims]:
        return self.get_tensor_profile_shape(self._named(binding), profile_index)

    def serialize(self) -> IHostMemory:
        contents = IHostMemory()
        self._native.write(contents.extend)
        return contents

    def create_execution_context(
        self, strategy: ExecutionContextAllocationStrategy | None = None
    ) -> "IExecutionContext":
        return IExecutionContext(self)

    def create_execution_context_without_device_memory(self) -> "IExecutionContext":
        return IExecutionContext(self)

    def _replace(self, native: _native.Engine) -> None:
        self._native = native
        for context in self._contexts:
            context._follow_engine()

    def _named(self, binding: int | str) -> str:
        return self._tensor(binding).name if isinstance(binding, str) else self[binding]

    def _tensor(self, name: str) -> TensorInfo:
        if name not in self._by_name:
            raise Error(f"there is no tensor '{name}'; the engine has {list(self)}")
        return self._by_name[name]


class IExecutionContext(Closed):
    """Unlike TensorRT's, it raises when it cannot run, since scripts seldom look at what execute returns."""

    name = ""
    device_memory = 0  # accepted, and not used

    def __init__(self, engine: ICudaEngine) -> None:
        self._engine = engine
        self._native = engine._native.create_context()
        self._profile = 0
        self._shapes = {name: engine.get_tensor_shape(name) for name in engine._inputs}
        self._refusals: dict[str, str] = {}
        self._addresses: dict[str, int] = {}
        self._allocators: dict[str, IOutputAllocator] = {}
        engine._contexts.add(self)

    @property
    def engine(self) -> ICudaEngine:
        return self._engine

    @property
    def active_optimization_profile(self) -> int:
        return self._profile

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not self._refusals and not any(-1 in shape for shape in self._shapes.values())

    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> bool:
        """Only recorded: a context admits the shapes of every profile."""
        if not 0 <= profile_index < self._engine.num_optimization_profiles:
            return self._fail(f"the engine has no profile {profile_index}")
        self._profile = profile_index
        return True

    def set_input_shape(self, name: str, shape: Sequence[int]) -> bool:
        if name not in self._shapes:
            return self._fail(f"there is no input '{name}'; the engine takes {list(self._shapes)}")
        try:
            self._native.set_shape(name, shape)
        except Error as error:
            self._refusals[name] = str(error)
            self._shapes[name] = Dims([-1] * max(len(shape), 1))
            return self._fail(str(error))
        self._refusals.pop(name, None)
        self._shapes[name] = Dims(shape)
        return True

    def get_tensor_shape(self, name: str) -> Dims:
        if name in self._shapes:
            return Dims(self._shapes[name])
        declared = self._engine.get_tensor_shape(name)
        if -1 not in declared:
            return declared
        self._raise_refusal()
        shape = None if self._unspecified() else self._native.get_shape(name)
        return declared if shape is None else Dims(shape)

    def infer_shapes(self) -> list[str]:
        """The inputs that still need a shape, or the values that decide one."""
        missing = self._unspecified()
        if not missing:
            self._native.get_shape(self._engine[-1])
        return missing

    def set_tensor_address(self, name: str, memory: SupportsIndex) -> bool:
        address, on_device = operator.index(memory), self._engine._on_gpu
        if on_device and self._engine._inputs.get(name):
            on_device = _is_device_address(address)  # TensorRT and Ingot may disagree on which inputs decide shapes
        try:
            self._native.set_address(name, 0 if name in self._allocators else address, on_device)
        except Error as error:
            return self._fail(str(error))
        self._addresses[name] = address
        return True

    def get_tensor_address(self, name: str) -> int:
        return self._addresses.get(name, 0)

    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator | None) -> bool:
        if self._engine.get_tensor_mode(name) != TensorIOMode.OUTPUT:
            return self._fail(f"there is no output '{name}'")
        self._allocators.pop(name, None)
        if output_allocator is not None:
            self._allocators[name] = output_allocator
        return self.set_tensor_address(name, self.get_tensor_address(name))

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        return self._allocators.get(name)

    def set_device_memory(self, memory: int, size: int) -> None:
        """Accepted, and not used."""

    def update_device_memory_size_for_shapes(self) -> int:
        return 0

    def execute_async_v3(self, stream_handle: SupportsIndex) -> bool:
        return self._execute(operator.index(stream_handle), wait=not self._engine._on_gpu)

    def execute_v2(self, bindings: Sequence[SupportsIndex]) -> bool:
        self._bind("execute_v2", bindings)
        return self._execute(0, wait=True)

    def execute_async_v2(self, bindings: Sequence[SupportsIndex], stream_handle: SupportsIndex) -> bool:
        self._bind("execute_async_v2", bindings)
        return self.execute_async_v3(stream_handle)

    def set_binding_shape(self, binding: int, shape: Sequence[int]) -> bool:
        return self.set_input_shape(self._engine._named(binding), shape)

    def get_binding_shape(self, binding: int) -> Dims:
        return self.get_tensor_shape(self._engine._named(binding))

    def _bind(self, caller: str, bindings: Sequence[SupportsIndex]) -> None:
        if len(bindings) != len(self._engine):
            raise Error(f"{caller} was given {len(bindings)} addresses, but the engine has {list(self._engine)}")
        for name, address in zip(self._engine, bindings, strict=True):
            self.set_tensor_address(name, address)

    def _follow_engine(self) -> None:
        self._native = self._engine._native.create_context()
        for name, shape in self._shapes.items():
            if -1 not in shape and name not in self._refusals:
                self._native.set_shape(name, shape)
        for name, address in list(self._addresses.items()):
            self.set_tensor_address(name, address)

    def _execute(self, stream: int, wait: bool) -> bool:
        self._raise_refusal()
        if self._engine._refittable and self._engine._on_gpu and _is_capturing(stream):
            self._engine._captured = True
        self._native.enqueue(stream, wait, functools.partial(self._allocate, stream))
        return True

    def _allocate(self, stream: int, name: str, dtype: str, shape: tuple[int, ...]) -> int:
        """Asked for each output that has an allocator, has no address, or has a size that depends on data."""
        size = volume(shape) * DATA_TYPES[dtype].itemsize
        allocator = self._allocators.get(name)
        if allocator is None:
            if size:
                remedy = "set_output_allocator" if self._addresses.get(name) else "set_tensor_address"
                cause = "has a size that depends on data" if self._addresses.get(name) else "has no address"
                raise Error(f"output '{name}' {cause}; call {remedy}")
            return 0
        held = self.get_tensor_address(name)
        address = allocator.reallocate_output_async(name, held, max(size, 1), _ALIGNMENT_BYTES, stream)
        if not address:
            raise Error(f"output '{name}': its allocator gave no memory for {size} bytes", ErrorCode.OUT_OF_MEMORY)
        allocator.notify_shape(name, Dims(shape))
        return operator.index(address)

    def _unspecified(self) -> list[str]:
        deciding = self._engine._inputs
        return [n for n, shape in self._shapes.items() if -1 in shape or (deciding[n] and not self._addresses.get(n))]

    def _raise_refusal(self) -> None:
        if self._refusals:
            raise Error("; ".join(self._refusals.values()))

    def _fail(self, message: str) -> bool:
        self._engine._logger.log(ILogger.ERROR, message)
        return False


class Runtime(Closed):
    engine_host_code_allowed = False  # accepted, and not used

    def __init__(self, logger: ILogger) -> None:
        self._logger = logger

    @property
    def logger(self) -> ILogger:
        return self._logger

    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine | None:
        """Takes bytes or an IStreamReader. None on failure, whose reason goes to the logger."""
        if isinstance(serialized_engine, IStreamReader):
            reader, serialized_engine = serialized_engine, bytearray()
            while chunk := reader.read(1 << 24):
                serialized_engine += chunk
        try:
            settings, log = [("device", b"current")], listener(self._logger)
            native = _native.open_engine(False, memoryview(serialized_engine), b"", settings, [], log, None)
        except Error as error:
            self._logger.log(ILogger.ERROR, str(error))
            return None
        return ICudaEngine(native, self._logger)
