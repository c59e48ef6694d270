"""What a script says about a build: flags, profiles, the timing cache and the progress monitor."""

from collections.abc import Sequence

from ingot import _native
from ingot._errors import Error
from ingot.tensorrt._base import Closed, Object
from ingot.tensorrt._calibrator import IInt8Calibrator
from ingot.tensorrt._logger import ILogger
from ingot.tensorrt._types import (
    BuilderFlag,
    DeviceType,
    Dims,
    HardwareCompatibilityLevel,
    IHostMemory,
    MemoryPoolType,
    PreviewFeature,
    ProfilingVerbosity,
    QuantizationFlag,
)

_NO_LIMIT_BYTES = 1 << 40


class IOptimizationProfile(Closed):
    def __init__(self) -> None:
        self._shapes: dict[str, tuple[Dims, Dims, Dims]] = {}

    def set_shape(self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]) -> None:
        ordered = all(0 <= low <= best <= high for low, best, high in zip(min, opt, max, strict=False))
        if not ordered or not len(min) == len(opt) == len(max):
            raise Error(f"input '{input}': {min}, {opt} and {max} must have one rank, with min <= opt <= max")
        self._shapes[input] = Dims(min), Dims(opt), Dims(max)

    def get_shape(self, input: str) -> list[Dims]:
        return [Dims(shape) for shape in self._shapes.get(input, ())]

    def set_shape_input(self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]) -> None:
        """Has no effect: Ingot admits any values in an input that decides a shape."""


class ITimingCache(Closed):
    def __init__(self) -> None:
        self._contents = b""

    def serialize(self) -> IHostMemory:
        return IHostMemory(_native.merge_caches(self._contents, b""))

    def combine(self, input_cache: "ITimingCache", ignore_mismatch: bool = False) -> bool:
        """Nothing mismatches: each entry is keyed by its GPU."""
        self._contents = _native.merge_caches(self._contents, input_cache._contents)
        return True

    def reset(self) -> bool:
        self._contents = b""
        return True


class IProgressMonitor(Object):
    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        """A phase begins."""

    def step_complete(self, phase_name: str, step: int) -> bool:
        """Return False to cancel the build."""
        return True

    def phase_finish(self, phase_name: str) -> None:
        """A phase ends."""


class IBuilderConfig(Closed):
    flags = 1 << int(BuilderFlag.TF32)
    builder_optimization_level = 3
    progress_monitor: IProgressMonitor | None = None
    int8_calibrator: IInt8Calibrator | None = None
    # Hints that Ingot has no use for.
    profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
    avg_timing_iterations = 1
    max_aux_streams = -1
    default_device_type = DeviceType.GPU
    DLA_core = -1
    quantization_flags = 0
    hardware_compatibility_level = HardwareCompatibilityLevel.NONE

    def __init__(self, logger: ILogger) -> None:
        self._logger = logger
        self._profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None
        self._cache: ITimingCache | None = None
        self._workspace_bytes: int | None = None
        self._tactic_sources = 0
        self._previews: dict[PreviewFeature, bool] = {}

    def set_flag(self, flag: BuilderFlag) -> None:
        self.flags |= 1 << int(flag)

    def clear_flag(self, flag: BuilderFlag) -> None:
        self.flags &= ~(1 << int(flag))

    def get_flag(self, flag: BuilderFlag) -> bool:
        return bool(self.flags >> int(flag) & 1)

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        self._workspace_bytes = int(pool_size)

    def get_memory_pool_limit(self, pool: MemoryPoolType) -> int:
        return _NO_LIMIT_BYTES if self._workspace_bytes is None else self._workspace_bytes

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        """A hint that Ingot has no use for."""
        self._tactic_sources = tactic_sources
        return True

    def get_tactic_sources(self) -> int:
        return self._tactic_sources

    def set_preview_feature(self, feature: PreviewFeature, enable: bool) -> None:
        """A hint that Ingot has no use for."""
        self._previews[feature] = enable

    def get_preview_feature(self, feature: PreviewFeature) -> bool:
        return self._previews.get(feature, False)

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        self._profiles.append(profile)
        return len(self._profiles) - 1

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        """Batches have its opt shapes. Without one, they have those of the first optimization profile."""
        self._calibration_profile = profile
        return True

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    def set_quantization_flag(self, flag: QuantizationFlag) -> None:
        """A hint that Ingot has no use for."""
        self.quantization_flags |= 1 << int(flag)

    def create_timing_cache(self, serialized_timing_cache: bytes | bytearray | memoryview) -> ITimingCache:
        cache = ITimingCache()
        try:
            cache._contents = _native.merge_caches(bytes(serialized_timing_cache), b"")
        except Error as error:  # most often, a cache that TensorRT wrote
            self._logger.log(ILogger.WARNING, f"{error}; starting with an empty one")
        return cache

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        self._cache = cache
        return True

    def get_timing_cache(self) -> ITimingCache | None:
        return self._cache
