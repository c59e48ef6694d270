"""TensorRT's Python interface, on Ingot: `import ingot.tensorrt as trt`.

`python -m ingot.tensorrt script.py` runs a script unchanged. Without a GPU, engines are built for the CPU and take host
addresses.
"""

import builtins
from typing import TYPE_CHECKING

from ingot import _native
from ingot.tensorrt._base import lacking
from ingot.tensorrt._builder import Builder
from ingot.tensorrt._calibrator import (
    CalibrationAlgoType,
    IInt8Calibrator,
    IInt8EntropyCalibrator,
    IInt8EntropyCalibrator2,
    IInt8LegacyCalibrator,
    IInt8MinMaxCalibrator,
)
from ingot.tensorrt._config import IBuilderConfig, IOptimizationProfile, IProgressMonitor, ITimingCache
from ingot.tensorrt._imports import install
from ingot.tensorrt._layers import ILayer, LayerType
from ingot.tensorrt._logger import ILogger, Logger
from ingot.tensorrt._network import INetworkDefinition, ITensor, OnnxParser, ParserError
from ingot.tensorrt._refit import Refitter, Weights
from ingot.tensorrt._runtime import ICudaEngine, IExecutionContext, IOutputAllocator, IStreamReader, Runtime
from ingot.tensorrt._types import (
    BuilderFlag,
    DataType,
    DeviceType,
    Dims,
    Dims2,
    Dims3,
    Dims4,
    ExecutionContextAllocationStrategy,
    HardwareCompatibilityLevel,
    IHostMemory,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    PreviewFeature,
    ProfilingVerbosity,
    QuantizationFlag,
    TacticSource,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    WeightsRole,
    nptype,
    volume,
)

__all__ = [
    "Builder",
    "BuilderFlag",
    "CalibrationAlgoType",
    "DataType",
    "DeviceType",
    "Dims",
    "Dims2",
    "Dims3",
    "Dims4",
    "ExecutionContextAllocationStrategy",
    "HardwareCompatibilityLevel",
    "IBuilderConfig",
    "ICudaEngine",
    "IExecutionContext",
    "IHostMemory",
    "IInt8Calibrator",
    "IInt8EntropyCalibrator",
    "IInt8EntropyCalibrator2",
    "IInt8LegacyCalibrator",
    "IInt8MinMaxCalibrator",
    "ILayer",
    "ILogger",
    "INetworkDefinition",
    "IOptimizationProfile",
    "IOutputAllocator",
    "IProgressMonitor",
    "IStreamReader",
    "ITensor",
    "ITimingCache",
    "LayerType",
    "Logger",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "OnnxParser",
    "OnnxParserFlag",
    "ParserError",
    "PreviewFeature",
    "ProfilingVerbosity",
    "QuantizationFlag",
    "Refitter",
    "Runtime",
    "TacticSource",
    "TensorFormat",
    "TensorIOMode",
    "TensorLocation",
    "Weights",
    "WeightsRole",
    "init_libnvinfer_plugins",
    "install",
    "nptype",
    "volume",
]

# Scripts split this at dots and make numbers of the parts, so Ingot's version comes after all four of TensorRT's.
__version__ = f"10.16.0.0+ingot{_native.version.replace('.', '_')}"

float32 = DataType.FLOAT
float16 = DataType.HALF
bfloat16 = DataType.BF16
int8 = DataType.INT8
int32 = DataType.INT32
int64 = DataType.INT64
uint8 = DataType.UINT8
bool = DataType.BOOL


def init_libnvinfer_plugins(logger: ILogger | None, namespace: str = "") -> builtins.bool:
    """Succeeds and loads nothing: Ingot has no plugins."""
    return True


if not TYPE_CHECKING:

    def __getattr__(name):
        raise lacking("tensorrt", name)
