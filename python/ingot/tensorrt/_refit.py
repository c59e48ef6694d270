"""TensorRT's Refitter, on Engine.refit."""

import math
from typing import Any

import numpy as np

from ingot._engine import Engine
from ingot._errors import Error
from ingot.tensorrt._base import Closed
from ingot.tensorrt._logger import ILogger
from ingot.tensorrt._runtime import ICudaEngine, read_array
from ingot.tensorrt._types import DATA_TYPES, DataType, TensorLocation, WeightsRole, dtype_name


class Weights(Closed):
    """Weights(array), or Weights(type, address, count). The memory is borrowed until the refit."""

    def __init__(self, a: Any = DataType.FLOAT, ptr: int = 0, count: int = 0) -> None:
        self._array = None if isinstance(a, DataType) else np.ascontiguousarray(a)
        if self._array is not None:
            if self._array.dtype.name not in DATA_TYPES or not self._array.dtype.isnative:
                raise Error(f"TensorRT has no weights of the type {self._array.dtype}; convert them")
            a, ptr, count = DATA_TYPES[self._array.dtype.name], self._array.ctypes.data, self._array.size
        self._dtype: DataType = a
        self._address, self._count = int(ptr), int(count)

    @property
    def dtype(self) -> DataType:
        return self._dtype

    @property
    def size(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        return self._count * self._dtype.itemsize


class Refitter(Closed):
    """The engine and its contexts take the new weights together, or not at all."""

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        described = Engine(engine._native).describe()
        if not described["refittable"]:
            raise Error("this engine is not refittable; build it with BuilderFlag.REFIT")
        self._engine, self._logger = engine, logger
        self._declared = {weight["name"]: weight for weight in described["weights"]}
        self._given: dict[str, tuple[Weights, TensorLocation]] = {}
        self._by_layer = {
            (node["name"], role): node[key]
            for node in described["convolutions"]
            for key, role in (("kernel", WeightsRole.KERNEL), ("bias", WeightsRole.BIAS))
            if node[key] in self._declared
        }
        others = self._declared.keys() - self._by_layer.values()
        self._by_layer |= {(name, WeightsRole.CONSTANT): name for name in self._declared if name in others}

    def get_all(self) -> tuple[list[str], list[WeightsRole]]:
        """A convolution's weights go by its name. Any other is a CONSTANT under its own."""
        return [layer for layer, _ in self._by_layer], [role for _, role in self._by_layer]

    def get_missing(self) -> tuple[list[str], list[WeightsRole]]:
        return [], []

    def set_weights(self, layer_name: str, role: WeightsRole, weights: Any) -> bool:
        if (layer_name, role) not in self._by_layer:
            return self._fail(f"the engine has no {role.name} weights in a layer '{layer_name}'; get_all() lists them")
        return self.set_named_weights(self._by_layer[layer_name, role], weights)

    def get_all_weights(self) -> list[str]:
        return list(self._declared)

    def get_missing_weights(self) -> list[str]:
        """Always none: a weight that is not given keeps its values."""
        return []

    def set_named_weights(self, name: str, weights: Any, location: TensorLocation = TensorLocation.HOST) -> bool:
        weights = weights if isinstance(weights, Weights) else Weights(weights)
        if name not in self._declared:
            return self._fail(f"the engine has no weight '{name}'; get_all_weights() lists the names")
        dtype, count = self._declared[name]["dtype"], math.prod(self._declared[name]["shape"])
        if (dtype_name(weights.dtype), weights.size) != (dtype, count):
            found = f"{weights.size} of {dtype_name(weights.dtype)}"
            return self._fail(f"weight '{name}' has {found}, but the engine takes {count} of {dtype}")
        if count and not weights._address:
            return self._fail(f"weight '{name}' has no address")
        self._given[name] = weights, location
        return True

    def refit_cuda_engine(self) -> bool:
        if self._engine._captured:
            return self._fail("a CUDA graph has captured this engine's weights; deserialize it again, and refit that")
        try:
            refitted = self._engine._native.refit(tuple(self._read(name) for name in self._given))
        except Error as error:
            return self._fail(str(error))
        self._engine._replace(refitted)
        return True

    def _read(self, name: str) -> tuple[str, object, bool]:
        weights, location = self._given[name]
        on_gpu = location == TensorLocation.DEVICE and self._engine._on_gpu
        return name, *read_array(weights._address, weights.dtype, self._declared[name]["shape"], on_gpu)

    def _fail(self, message: str) -> bool:
        self._logger.log(ILogger.ERROR, message)
        return False
