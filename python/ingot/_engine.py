"""Engines, and the functions that make them."""

import io
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ingot import _arrays, _native, _operators, _options, _pixels
from ingot._errors import Error
from ingot._operators import Operators
from ingot._options import ShapeRange
from ingot._pixels import Channels

Path: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = Path | bytes | bytearray | memoryview
Progress: TypeAlias = Callable[[str, int, int], object]


class TensorInfo(NamedTuple):
    """An input or output. A size that varies reads -1, and `shape` is None if the rank varies too."""

    name: str
    dtype: str
    shape: tuple[int, ...] | None


class Engine:
    """A compiled model, from `build` or `load`. Any number of threads may run it at once."""

    __module__ = "ingot"

    def __init__(self, native: _native.Engine) -> None:
        input_count, output_count, _ = native.counts()
        tensors = [TensorInfo(*native.tensor(index)) for index in range(input_count + output_count)]
        self._native = native
        self._inputs, self._outputs = tensors[:input_count], tensors[input_count:]
        self._input_names = [tensor.name for tensor in self._inputs]
        self._known = set(self._input_names)
        self._required = {name for index, name in enumerate(self._input_names) if not native.is_optional(index)}
        self._output_names = [tensor.name for tensor in self._outputs]
        self._pixels = _pixels.Coder(native)

    @property
    def inputs(self) -> list[TensorInfo]:
        return list(self._inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._outputs)

    @property
    def device(self) -> str:
        """Where the engine runs: "cpu" or "cuda:N"."""
        index = self._native.cuda_device()
        return "cpu" if index < 0 else f"cuda:{index}"

    @property
    def ranges(self) -> list[dict[str, tuple[tuple[int, ...] | None, ...]]]:
        """For each range that the engine was built for, every input's min, opt and max shape."""
        return [
            {
                name: tuple(self._native.range_shape(each, index, bound) for bound in range(3))
                for index, name in enumerate(self._input_names)
            }
            for each in range(self._native.counts()[2])
        ]

    @property
    def memory_bytes(self) -> int:
        """Activations, workspace, staging and plans held for runs, but not weights, nor what a running call holds."""
        return self._native.memory_bytes()

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        tile: bool | tuple[int, int] = False,
        outputs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Returns fresh outputs in graph order, of the library and on the device of the inputs.

        With PyTorch or CuPy tensors on the GPU, the work is enqueued on the current stream and not waited for.
        `tile` runs pictures of any size in overlapping tiles, of at most (height, width) or of a size that suits, and
        waits. `outputs` gives arrays to write some outputs into; an input may be one, to update a cache in place.
        """
        if tile is False:
            given = None if outputs is None else self._writable(outputs)
            return self._native.run(inputs, self._in_order, _arrays.adapt, _arrays.destination_for, given)
        if outputs is not None:
            raise Error("a run in tiles makes its own outputs; leave out `outputs` or `tile`")
        size = _options.tile_size(tile)
        return self._native.run_tiled(self._in_order(inputs), *size, _arrays.adapt, _arrays.destination_for)

    def encode(
        self, pixels: Any, name: str | None = None, *, mean: Channels = 0, std: Channels = 1, bgr: bool = False
    ) -> Any:
        """Turns HxWxC pixels, of uint8 or uint16, into the tensor that an input takes: the first, unless one is named.

        A float tensor holds (pixel - mean) / std, with pixels from 0 to 1. `bgr` says that the model wants that order.
        The result is of the library and on the device of `pixels`.
        """
        return self._pixels.encode(_pixels.find_tensor(self._input_names, name), pixels, mean, std, bgr)

    def decode(
        self,
        tensor: Any,
        name: str | None = None,
        *,
        dtype: str = "uint8",
        mean: Channels = 0,
        std: Channels = 1,
        bgr: bool = False,
    ) -> Any:
        """The reverse of `encode`, for an output: HxWxC pixels of "uint8" or "uint16", clamped and rounded."""
        index = len(self._inputs) + _pixels.find_tensor(self._output_names, name)
        return self._pixels.decode(index, tensor, dtype, mean, std, bgr)

    def profile(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Runs, and returns what `ingot bench --profile --json` finds: each step's tactic, shapes, work and time."""
        return dict(
            json.loads(self._native.profile(inputs, self._in_order, _arrays.adapt, _arrays.destination_for, None))
        )

    def synchronize(self) -> None:
        """Waits for the runs enqueued so far, and raises any fault that they met, such as an index out of range."""
        self._native.synchronize()

    def refit(self, weights: Mapping[str, Any]) -> "Engine":
        """A new engine with these values for the model's initializers. This one, built `refittable`, is unchanged."""
        if not isinstance(weights, Mapping):
            raise Error(f"refit takes a dict from initializers' names to arrays, not {type(weights).__name__}")
        return Engine(self._native.refit(tuple(_arrays.host_weight(*item) for item in weights.items())))

    def save(self, path: Path) -> None:
        """Writes the engine file, whole or not at all."""
        self._native.save(os.fsencode(path))

    def to_bytes(self) -> bytes:
        """The contents of the engine file."""
        file = io.BytesIO()
        self._native.write(file.write)
        return file.getvalue()

    def describe(self) -> dict[str, Any]:
        """What `ingot inspect --json` prints: tensors, ranges, options, metadata, memory and kernels."""
        return dict(json.loads(self._native.describe()))

    def __repr__(self) -> str:
        return f"<ingot.Engine on {self.device}: {', '.join(self._input_names)} -> {', '.join(self._output_names)}>"

    def _writable(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        for name, array in outputs.items():
            if name not in self._output_names:
                raise Error(f"there is no output '{name}'; the engine gives {self._output_names}")
            _arrays.check_writable(name, array, self._outputs[self._output_names.index(name)].dtype)
        return dict(outputs)

    def _in_order(self, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        names = self._input_names
        if not isinstance(inputs, Mapping):
            raise Error(f"run takes a dict from input names to arrays, not {type(inputs).__name__}; give {names}")
        if not self._required <= inputs.keys() <= self._known:
            faults = [f"there is no input '{name}'" for name in inputs if name not in names]
            faults += [f"input '{name}' is missing" for name in names if name in self._required - inputs.keys()]
            raise Error(f"{', '.join(faults)}; the engine takes {names}")
        return tuple(map(inputs.get, names))


def _split(source: Source) -> tuple[bytes | bytearray | memoryview | None, bytes]:
    if isinstance(source, str | os.PathLike):
        return None, os.fsencode(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return source, b""
    raise Error(f"expected a path or a file's bytes, not {type(source).__name__}")


def _host_samples(samples: Iterable[Mapping[str, Any]]) -> tuple[tuple[tuple[str, object, bool], ...], ...]:
    listed = list(samples)
    if not all(isinstance(sample, Mapping) for sample in listed):
        raise Error("samples takes a list of dicts, each from input names to arrays")
    return tuple(tuple(_arrays.host_weight(*item) for item in sample.items()) for sample in listed)


def build(
    model: Source,
    *,
    device: str | None = None,
    precision: str | None = None,
    shapes: ShapeRange | Sequence[ShapeRange] | None = None,
    workspace: int | str | None = None,
    level: int | None = None,
    cache: Path | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    operators: Operators | None = None,
    samples: Iterable[Mapping[str, Any]] = (),
    max_error: float | None = None,
    **options: object,
) -> Engine:
    """Compiles an ONNX model, given as a path or as bytes.

    `shapes` maps an input's name to one shape or to (min, opt, max); a list of such dicts gives several ranges.
    `progress(phase, done, total)` may return False to cancel. `operators` are custom ones, or the paths of libraries
    of them. `samples` are inputs, as for `run`, that calibrate an 8-bit precision. `max_error` keeps enough layers in a
    wider type to bring the relative L2 error on them within it, and `describe()["measured"]` then says what that took.
    Any other keyword is an option of the command, with underscores for dashes.
    """
    options.update(device=device, precision=precision, workspace=workspace, level=level, cache=cache, threads=threads)
    options["operators"], own = _operators.split(operators)
    settings, ranges = _options.settings(options), _options.ranges(shapes)
    arrays = _host_samples(samples)
    if max_error is not None and not (arrays and max_error > 0):
        raise Error(f"max_error is {max_error}; it must be above 0, and needs `samples` to be measured on")
    log, limit = _options.report, max_error or -1
    return Engine(_native.open_engine(True, *_split(model), settings, ranges, log, progress, own, arrays, limit))


def load(
    engine: Source,
    *,
    device: str | None = None,
    threads: int | None = None,
    operators: Operators | None = None,
    **options: object,
) -> Engine:
    """Loads an engine, given as a path or as bytes."""
    options.update(device=device, threads=threads)
    options["operators"], own = _operators.split(operators)
    return Engine(
        _native.open_engine(False, *_split(engine), _options.settings(options), [], _options.report, None, own)
    )


def pack(
    model: Path,
    output: Path | None = None,
    *,
    external_data: str | None = None,
    threshold: int | None = None,
    metadata: Mapping[str, str] | None = None,
    expect: Sequence[str] | None = None,
    check: bool = True,
) -> list[str]:
    """Writes an ONNX model again, in place by default, as `ingot pack` does. Returns the files, the graph first."""
    if bad := [key for key in metadata or {} if "=" in key]:
        raise Error(f"the metadata key '{bad[0]}' must not contain '='")
    options = {
        "external_data": external_data,
        "threshold": threshold,
        "metadata": [f"{key}={value}" for key, value in (metadata or {}).items()],
        "expect": expect,
        "skip_check": not check,
    }
    report = _native.pack(os.fsencode(model), os.fsencode(output or model), _options.settings(options))
    return [file["path"] for file in json.loads(report)["files"]]


def doctor() -> dict[str, Any]:
    """What `ingot doctor --json` prints: the processors and libraries found, and what to do about missing ones."""
    return dict(json.loads(_native.doctor()))
