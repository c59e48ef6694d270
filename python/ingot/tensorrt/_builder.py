"""TensorRT's builder: turns a network and a config into Ingot's options, and builds."""

import contextlib
import glob
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ingot import _native, _options
from ingot._engine import Progress
from ingot._errors import Error
from ingot.tensorrt._base import Closed
from ingot.tensorrt._calibrator import Sample, find_ranges
from ingot.tensorrt._config import IBuilderConfig, IOptimizationProfile, IProgressMonitor
from ingot.tensorrt._layers import LayerType
from ingot.tensorrt._logger import ILogger, listener
from ingot.tensorrt._network import INetworkDefinition, ITensor
from ingot.tensorrt._runtime import ICudaEngine
from ingot.tensorrt._types import BuilderFlag, DataType, IHostMemory, NetworkDefinitionCreationFlag

_FLOAT_TYPES = {DataType.FLOAT: "fp32", DataType.HALF: "fp16", DataType.BF16: "bf16"}


def _eight_bits(network: INetworkDefinition, config: IBuilderConfig) -> str | None:
    """A model that is quantised already is left as it is. Of two permitted types we take int8, which every GPU has."""
    if network.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED):
        return None
    if any(layer.type in (LayerType.QUANTIZE, LayerType.DEQUANTIZE) for layer in network):
        return None
    return "int8" if config.get_flag(BuilderFlag.INT8) else "fp8" if config.get_flag(BuilderFlag.FP8) else None


def _precision(network: INetworkDefinition, config: IBuilderConfig) -> str | None:
    """None keeps the model's types. Of two permitted half types we take bf16, which cannot overflow."""
    if not network.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED):
        half = "bf16" if config.get_flag(BuilderFlag.BF16) else "fp16" if config.get_flag(BuilderFlag.FP16) else None
        if permitted := "+".join(filter(None, [_eight_bits(network, config), half])):
            return permitted
    return None if config.get_flag(BuilderFlag.TF32) or network._has_half_weights else "fp32"


def _batch_shapes(network: INetworkDefinition, config: IBuilderConfig) -> dict[ITensor, Sequence[int]]:
    profile = config.get_calibration_profile() or next(iter(config._profiles), IOptimizationProfile())
    opt: dict[str, Sequence[int]] = {name: bounds[1] for name, bounds in profile._shapes.items()}
    return {t: opt.get(t.name, t._shape if t._shape or t._rank_is_known else (-1,)) for t in network._inputs}


def _io_types(network: INetworkDefinition) -> list[str]:
    changed = [tensor for tensor in network._inputs + network._outputs if tensor.dtype != tensor._declared_dtype]
    for tensor in changed:
        if tensor.dtype not in _FLOAT_TYPES or tensor._declared_dtype not in _FLOAT_TYPES:
            raise Error(f"tensor '{tensor.name}': its type can change only between float32, float16 and bfloat16")
    return [f"{glob.escape(tensor.name)}={_FLOAT_TYPES[tensor.dtype]}" for tensor in changed]


def _shapes(network: INetworkDefinition, config: IBuilderConfig) -> list[_options.ShapeRange]:
    """One range for each profile, without the inputs that the model fixes anyway."""
    fixed = {t.name: [t._declared_shape] * 3 for t in network._inputs if t._rank_is_known}
    pinned = {t.name: [t._shape] * 3 for t in network._inputs if t._shape != t._declared_shape and -1 not in t._shape}
    profiles = [{**pinned, **profile._shapes} for profile in config._profiles] or [{**pinned}]
    ranges = [{name: bounds for name, bounds in each.items() if list(bounds) != fixed.get(name)} for each in profiles]
    return [each for each in ranges if each]


@contextlib.contextmanager
def _cache_file(config: IBuilderConfig) -> Iterator[Path | str | None]:
    """The `cache` option. The script's cache object is a file for as long as the build lasts."""
    cache = config.get_timing_cache()
    if config.get_flag(BuilderFlag.DISABLE_TIMING_CACHE):
        yield "none"
    elif cache is None:
        yield None
    else:
        with tempfile.TemporaryDirectory(prefix="ingot-") as folder:
            path = Path(folder, "timing.cache")
            path.write_bytes(cache.serialize())
            try:
                yield path
            finally:
                cache._contents = _native.merge_caches(cache._contents, path.read_bytes())


@contextlib.contextmanager
def _progress(monitor: IProgressMonitor | None) -> Iterator[Progress | None]:
    if monitor is None:
        yield None
        return
    started: list[tuple[str, int]] = []

    def finish() -> None:
        if started:
            monitor.phase_finish(started.pop()[0])

    def report(phase: str, done: int, total: int) -> bool:
        if started != [(phase, total)]:
            finish()
            started.append((phase, total))
            monitor.phase_start(phase, None, max(total, 1))
        return monitor.step_complete(phase, max(done - 1, 0)) is not False

    try:
        yield report
    finally:
        finish()


class Builder(Closed):
    platform_has_fast_fp16 = True
    platform_has_tf32 = True
    platform_has_fast_int8 = True
    num_DLA_cores = 0
    max_threads = 1  # a hint that Ingot has no use for

    def __init__(self, logger: ILogger) -> None:
        self._logger = logger

    @property
    def logger(self) -> ILogger:
        return self._logger

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(int(flags))

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self._logger)

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory | None:
        """None on failure, whose reason goes to the logger."""
        engine = self.build_engine_with_config(network, config)
        return None if engine is None else engine.serialize()

    def build_engine_with_config(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine | None:
        try:
            return ICudaEngine(self._build(network, config), self._logger)
        except Error as error:
            self._logger.log(ILogger.ERROR, str(error))
            return None

    def _build(self, network: INetworkDefinition, config: IBuilderConfig) -> _native.Engine:
        if (source := network._source) is None:
            raise Error("the network is empty; parse an ONNX model into it first")
        ranges = _options.ranges(_shapes(network, config))
        with _cache_file(config) as cache, _progress(config.progress_monitor) as progress:
            options = {
                "device": "current",
                "precision": _precision(network, config),
                "io_type": _io_types(network),
                "keep_fp32": [glob.escape(layer.name) for layer in network if layer._keeps_fp32()],
                "workspace": config._workspace_bytes,
                "level": min(config.builder_optimization_level, 5),
                "cache": cache,
                "refittable": config.get_flag(BuilderFlag.REFIT),
            }
            log = listener(self._logger)

            def measure(samples: tuple[Sample, ...], earlier: list[str]) -> str:
                return _native.calibrate(
                    *source, _options.settings(options | {"range": earlier}), log, progress, samples
                )

            if _eight_bits(network, config):
                options["keep_half"] = [glob.escape(layer.name) for layer in network if layer._keeps_half()]
                if (calibrator := config.int8_calibrator) is not None:
                    options["range"] = find_ranges(calibrator, _batch_shapes(network, config), measure, self._logger)
            return _native.open_engine(True, *source, _options.settings(options), ranges, log, progress)
