"""TensorRT's calibrators. Their batches become samples, and their cache holds Ingot's ranges."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from ingot._errors import Error
from ingot.tensorrt._base import Enumeration, Object
from ingot.tensorrt._logger import ILogger
from ingot.tensorrt._network import ITensor
from ingot.tensorrt._runtime import is_on_gpu, read_array

# Batches are copied to the host, and measured when they have reached this size.
_HELD_BYTES_MAX = 1 << 30

Sample: TypeAlias = tuple[tuple[str, Any, bool], ...]
Measure: TypeAlias = Callable[[tuple[Sample, ...], list[str]], str]  # from samples and earlier ranges to the report


class CalibrationAlgoType(Enumeration):
    """Ingot finds ranges in its own way, whichever is asked for."""

    LEGACY_CALIBRATION = 0
    ENTROPY_CALIBRATION = 1
    ENTROPY_CALIBRATION_2 = 2
    MINMAX_CALIBRATION = 3


class IInt8Calibrator(Object):
    _algorithm = CalibrationAlgoType.MINMAX_CALIBRATION

    def get_algorithm(self) -> CalibrationAlgoType:
        return self._algorithm

    def get_batch_size(self) -> int:
        """Not asked: a batch has the shapes of the calibration profile."""
        return 1

    def get_batch(self, names: list[str]) -> Sequence[int] | None:
        """The address of each named input, or nothing when the batches have run out."""
        raise NotImplementedError("a calibrator must define get_batch(names)")

    def read_calibration_cache(self) -> bytes | bytearray | memoryview | None:
        return None

    def write_calibration_cache(self, cache: memoryview) -> None:
        """Given what `read_calibration_cache` may return to a later build."""


class IInt8LegacyCalibrator(IInt8Calibrator):
    _algorithm = CalibrationAlgoType.LEGACY_CALIBRATION


class IInt8EntropyCalibrator(IInt8Calibrator):
    _algorithm = CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8EntropyCalibrator2(IInt8Calibrator):
    _algorithm = CalibrationAlgoType.ENTROPY_CALIBRATION_2


class IInt8MinMaxCalibrator(IInt8Calibrator):
    pass


def _cached_ranges(cache: bytes) -> list[str] | None:
    try:
        ranges = json.loads(cache)["ranges"]
    except (ValueError, TypeError, KeyError):
        return None
    return ranges if isinstance(ranges, list) and all(isinstance(each, str) for each in ranges) else None


def _batches(calibrator: IInt8Calibrator, inputs: Mapping[ITensor, Sequence[int]]) -> Iterator[Sample]:
    """Each is copied at once, since scripts reuse or free its memory."""
    for tensor, shape in inputs.items():
        if -1 in shape:
            raise Error(f"input '{tensor.name}' has no fixed shape to calibrate at; give the config a profile for it")
    names = [tensor.name for tensor in inputs]
    while given := calibrator.get_batch(list(names)):
        addresses = [int(address or 0) for address in given]
        if len(addresses) != len(names) or not all(addresses):
            raise Error(f"the calibrator's get_batch returned {given}; it must give an address for each of {names}")
        yield tuple(
            (tensor.name, *read_array(address, tensor.dtype, shape, is_on_gpu(address)))
            for (tensor, shape), address in zip(inputs.items(), addresses, strict=True)
        )


def _gathered(samples: Iterator[Sample]) -> Iterator[tuple[Sample, ...]]:
    held, held_bytes = [], 0
    for sample in samples:
        held.append(sample)
        held_bytes += sum(array.nbytes for _, array, _ in sample)
        if held_bytes >= _HELD_BYTES_MAX:
            yield tuple(held)
            held, held_bytes = [], 0
    if held:
        yield tuple(held)


def find_ranges(
    calibrator: IInt8Calibrator, inputs: Mapping[ITensor, Sequence[int]], measure: Measure, logger: ILogger
) -> list[str]:
    """The values of the option `range`, from the calibrator's cache or else from its batches."""
    cache = bytes(calibrator.read_calibration_cache() or b"")
    if (cached := _cached_ranges(cache)) is not None:
        return cached
    is_foreign = cache.startswith(b"TRT-")
    if cache:
        fault = "is TensorRT's, which Ingot neither reads nor replaces" if is_foreign else "is damaged"
        logger.log(ILogger.WARNING, f"the calibration cache {fault}; calibrating on the batches")
    report, ranges = "", list[str]()
    for samples in _gathered(_batches(calibrator, inputs)):
        report = measure(samples, ranges)
        ranges = json.loads(report)["ranges"]
    if not report:
        logger.log(ILogger.WARNING, "the calibrator gave no batch")
    elif not is_foreign:
        calibrator.write_calibration_cache(memoryview(report.encode()))
    return ranges
