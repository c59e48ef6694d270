"""TensorRT's enumerations and value types."""

import math
from collections.abc import Iterable
from typing import Any, SupportsIndex

from ingot._arrays import numpy_dtype
from ingot.tensorrt._base import Enumeration, Object


class DataType(Enumeration):
    FLOAT = 0
    HALF = 1
    INT8 = 2
    INT32 = 3
    BOOL = 4
    UINT8 = 5
    BF16 = 7
    INT64 = 8
    # Types that TensorRT lacks.
    FLOAT64 = 100
    INT16 = 101
    UINT16 = 102
    UINT32 = 103
    UINT64 = 104

    @property
    def itemsize(self) -> int:
        return 2 if self is DataType.BF16 else numpy_dtype(dtype_name(self)).itemsize


def dtype_name(dtype: DataType) -> str:
    return {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}.get(dtype.name, dtype.name.lower())


DATA_TYPES = {dtype_name(dtype): dtype for dtype in DataType}


def nptype(trt_type: DataType) -> Any:
    return numpy_dtype(dtype_name(trt_type)).type


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


class TensorIOMode(Enumeration):
    NONE = 0
    INPUT = 1
    OUTPUT = 2


class TensorLocation(Enumeration):
    DEVICE = 0
    HOST = 1


class TensorFormat(Enumeration):
    """Every tensor is LINEAR. The others are here for scripts to compare with."""

    LINEAR = 0
    CHW16 = 4
    HWC = 8


class NetworkDefinitionCreationFlag(Enumeration):
    EXPLICIT_BATCH = 0
    STRONGLY_TYPED = 1


class OnnxParserFlag(Enumeration):
    NATIVE_INSTANCENORM = 0


class BuilderFlag(Enumeration):
    """FP16, BF16, INT8, FP8, TF32, REFIT and DISABLE_TIMING_CACHE have effect. Ingot has no use for the others."""

    FP16 = 0
    INT8 = 1
    GPU_FALLBACK = 3
    REFIT = 4
    DISABLE_TIMING_CACHE = 5
    TF32 = 6
    SPARSE_WEIGHTS = 7
    OBEY_PRECISION_CONSTRAINTS = 9
    PREFER_PRECISION_CONSTRAINTS = 10
    DIRECT_IO = 11
    REJECT_EMPTY_ALGORITHMS = 12
    VERSION_COMPATIBLE = 13
    FP8 = 15
    BF16 = 17
    WEIGHT_STREAMING = 21


class QuantizationFlag(Enumeration):
    CALIBRATE_BEFORE_FUSION = 0


class MemoryPoolType(Enumeration):
    WORKSPACE = 0


class DeviceType(Enumeration):
    GPU = 0
    DLA = 1


class ProfilingVerbosity(Enumeration):
    LAYER_NAMES_ONLY = 0
    NONE = 1
    DETAILED = 2


class TacticSource(Enumeration):
    CUBLAS = 0
    CUBLAS_LT = 1
    CUDNN = 2
    EDGE_MASK_CONVOLUTIONS = 3
    JIT_CONVOLUTIONS = 4


class ExecutionContextAllocationStrategy(Enumeration):
    STATIC = 0
    ON_PROFILE_CHANGE = 1
    USER_MANAGED = 2


class PreviewFeature(Enumeration):
    PROFILE_SHARING_0806 = 0
    ALIASED_PLUGIN_IO_10_03 = 1
    RUNTIME_ACTIVATION_RESIZE_10_10 = 2


class HardwareCompatibilityLevel(Enumeration):
    """Every engine runs on every GPU, whichever is asked for."""

    NONE = 0
    AMPERE_PLUS = 1
    SAME_COMPUTE_CAPABILITY = 2


class WeightsRole(Enumeration):
    KERNEL = 0
    BIAS = 1
    SHIFT = 2
    SCALE = 3
    CONSTANT = 4
    ANY = 5


class Dims(list[int]):
    """A shape that can be changed in place, and that prints, slices and compares like a tuple."""

    MAX_DIMS = 12

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        return tuple(self)[index]

    def __repr__(self) -> str:
        return repr(tuple(self))


class _RankedDims(Dims):
    """Made from its sizes, from one sequence of them, or from nothing, which gives zeros."""

    _rank = 0

    def __init__(self, *sizes: Any) -> None:
        super().__init__(sizes[0] if len(sizes) == 1 else sizes or [0] * self._rank)
        if len(self) != self._rank:
            raise ValueError(f"{type(self).__name__} takes {self._rank} sizes, but was given {len(self)}")


class Dims2(_RankedDims):
    _rank = 2


class Dims3(_RankedDims):
    _rank = 3


class Dims4(_RankedDims):
    _rank = 4


class IHostMemory(bytearray, Object):
    """The bytes of an engine or a timing cache."""

    @property
    def nbytes(self) -> int:
        return len(self)

    def __repr__(self) -> str:
        return f"<IHostMemory of {len(self)} bytes>"
