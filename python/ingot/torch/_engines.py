"""Finds the engine for a call on disk, or exports and builds it. Each file's metadata records what it was made from."""

import json
import logging
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import onnx
import torch

import ingot
from ingot._errors import Error, ErrorCode, IngotWarning
from ingot.torch._fingerprint import digest_of, tensors_digest, weights_digest
from ingot.torch._onnx import (
    USE_THE_BACKEND,
    Exporter,
    check_is_stateless,
    guard_names,
    renamed,
    write_onnx,
    write_with_weights,
)
from ingot.torch._shapes import Coverage, Range, dynamic_axes
from ingot.torch._structure import Skeleton, Tensors
from ingot.torch._trace import Call, Target, Trace

# Digests of the "source" (options and weights), the kind of "call", its "trace" and its "sizes"; and whether the engine
# is "exact", or for those sizes alone.
Record: TypeAlias = dict[str, Any]

_RECORD_KEY = "ingot.torch"
# These say where and how an engine runs or is tuned, so another value does not make a file stale.
_LOAD_OPTIONS = ("threads", "cache")
_REFUSALS = (ErrorCode.INVALID_ARGUMENT, ErrorCode.INVALID_FILE, ErrorCode.UNSUPPORTED)
_MANY_ENGINES = 8

_logger = logging.getLogger("ingot")


@dataclass
class Recipe:
    """All that decides an engine, but for the module and the call."""

    path: Path
    coverage: Coverage
    exporter: Exporter
    options: dict[str, Any] = field(default_factory=dict)  # of ingot.build
    not_before: float = 0  # older files are stale

    def digest(self, weights: str) -> str:
        options = {key: value for key, value in self.options.items() if key not in (*_LOAD_OPTIONS, "progress")}
        if options.get("samples"):
            options["samples"] = [
                [list(each), tensors_digest(map(torch.as_tensor, each.values()))] for each in options["samples"]
            ]
        coverage = [self.coverage.given, self.coverage.groups, self.coverage.batch]
        return digest_of([weights, coverage, vars(self.exporter), options])


class Compiled(NamedTuple):
    """An engine, and how the tensors of a call and of its result map to its own."""

    engine: ingot.Engine
    inputs: list[tuple[str, str, torch.dtype]]  # name in the call, name in the engine, type
    outputs: dict[str, str]
    result: Skeleton
    guards: Tensors  # outputs that must have these values for the others to be right

    def run(self, tensors: Tensors) -> Tensors:
        inputs = {}
        for outer, inner, dtype in self.inputs:
            x = tensors[outer]
            inputs[inner] = x if x.dtype == dtype else x.to(dtype)
        outputs = self.engine.run(inputs)
        if not inputs:
            device = next(iter(tensors.values())).device
            outputs = {name: torch.as_tensor(y, device=device) for name, y in outputs.items()}
        return outputs


class _Request:
    """One call that needs an engine."""

    def __init__(self, target: Target, call: Call, recipe: Recipe, device: str) -> None:
        coverage, self.names = recipe.coverage, renamed(call.tensors, recipe.exporter.input_names)
        self.recipe, self.device = recipe, device
        self.tensors = {name: coverage.at_capacity(self.names[name], x) for name, x in call.tensors.items()}
        self.shapes = {self.names[name]: tuple(x.shape) for name, x in self.tensors.items()}
        self.ranges = coverage.ranges({self.names[name]: x for name, x in self.tensors.items()})
        self.axes = dynamic_axes(self.ranges)
        self.trace = Trace(target, Call(call.arguments, self.tensors))
        self.outputs = renamed(self.trace.flat.outputs, recipe.exporter.output_names)
        fixed = [coverage.fixed_sizes(name, shape) for name, shape in self.shapes.items()]
        kind = digest_of([call.arguments, fixed, self.trace.dtypes])
        self.record: Record = {"call": kind, "trace": self.trace.digest, "sizes": digest_of(self.shapes)}

    def pair_with(self, engine: ingot.Engine) -> Compiled | None:
        """None if the engine, made for a range, fails at these sizes: an exporter too can fix one."""
        names = {inner: outer for outer, inner in self.names.items()}
        inputs = [(names[name], name, getattr(torch, dtype)) for name, dtype, _ in engine.inputs]
        present = {each.name for each in engine.outputs}
        guards = {
            name: x for name, x in zip(guard_names(self.trace), self.trace.guards, strict=True) if name in present
        }
        compiled = Compiled(engine, inputs, self.outputs, self.trace.result, guards)
        if not self.axes:
            return compiled
        try:
            found = compiled.run(self.tensors)
        except Error as error:
            if error.code not in _REFUSALS:
                raise
            return None
        agrees = all(found[inner].shape == self.trace.output_shapes[outer] for outer, inner in self.outputs.items())
        return compiled if agrees else None


def _load(path: Path, recipe: Recipe, device: str) -> tuple[ingot.Engine | None, Record]:
    if not path.exists() or path.stat().st_mtime < recipe.not_before:
        return None, {}
    try:
        engine = ingot.load(path, device=device, **{key: recipe.options.get(key) for key in _LOAD_OPTIONS})
    except Error as error:
        if error.code not in (ErrorCode.INVALID_FILE, ErrorCode.UNSUPPORTED):
            raise
        _logger.warning("%s; building it again", error)
        return None, {}
    return engine, dict(json.loads(engine.describe()["metadata"].get(_RECORD_KEY, "{}")))


def _agree(a: Record, b: Record, *keys: str) -> bool:
    return all(a.get(key) == b.get(key) for key in keys)


def _serves(record: Record, wanted: Record) -> bool:
    return _agree(record, wanted, "source", "call", "trace", *["sizes"] * bool(record.get("exact")))


def _side_path(path: Path, record: Record) -> Path:
    digest = digest_of([record["call"], record["trace"], record["exact"] and record["sizes"]])
    return path.with_stem(f"{path.stem}.{digest[:8]}")


def _check_names(target: Target, request: _Request) -> None:
    """A name may also be that of an optional argument that this call leaves out."""
    coverage, present = request.recipe.coverage, [*request.shapes, *request.outputs.values()]
    known = {*present, *request.recipe.exporter.input_names, *target.signature.parameters}
    for name in sorted(coverage.ranged | coverage.capacities.keys()):
        if name not in known and name.rpartition("_")[0] not in known:
            raise Error(f"there is no tensor '{name}'; the module has {present}")


def _append_record(path: Path, record: Record) -> None:
    """Protobuf merges a message that is appended to another, so the model need not be read."""
    entry = onnx.StringStringEntryProto(key=_RECORD_KEY, value=json.dumps(record))
    with path.open("ab") as file:
        file.write(onnx.ModelProto(metadata_props=[entry]).SerializeToString())


def _samples(request: _Request, inputs: set[str]) -> list[Tensors]:
    """Those that were given, or else the call itself if the build has a use for any. `inputs` are the model's."""
    options = request.recipe.options
    call = {request.names[name]: x for name, x in request.tensors.items()}
    given = options.get("samples")
    if given is None:
        has_eight_bits = str(options.get("precision")).lower().startswith(("fp8", "int8"))
        given = [call] if has_eight_bits or options.get("max_error") else []
    if unknown := {name for sample in given for name in sample} - call.keys():
        raise Error(f"a sample has the tensor '{min(unknown)}', but the call has {list(call)}")
    at_capacity = request.recipe.coverage.at_capacity
    return [
        {name: at_capacity(name, torch.as_tensor(x).detach()) for name, x in sample.items() if name in inputs}
        for sample in given
    ]


def _build_for(ranges: list[Range], model: Path, request: _Request, record: Record) -> Compiled:
    kept, size = {value.name for value in onnx.load(model, load_external_data=False).graph.input}, model.stat().st_size
    shapes = [{name: bounds for name, bounds in each.items() if name in kept} for each in ranges]
    pad = request.recipe.coverage.pad_options({*kept, *request.outputs.values()})
    options: dict[str, Any] = request.recipe.options | {"samples": _samples(request, kept)}
    _append_record(model, record)
    try:
        engine = ingot.build(model, device=request.device, shapes=shapes, pad=pad, **options)
    finally:
        with model.open("r+b") as file:
            file.truncate(size)
    if not (compiled := request.pair_with(engine)):
        raise Error(f"the exported model does not give the module's shapes; {USE_THE_BACKEND}", ErrorCode.UNSUPPORTED)
    return compiled


class Engines:
    """Those of one module or method. The first goes in the recipe's path, and the others beside it."""

    def __init__(self, target: Target, recipe: Recipe) -> None:
        self._target, self._recipe = target, recipe
        self._weights: str | None = None  # their digest
        self._open: list[tuple[ingot.Engine, Record, str]] = []
        self._weightless: dict[str, bytes] = {}  # exports that new weights can use again
        self._has_served = False  # since the module last changed

    def notice_change(self) -> None:
        self._weights, self._has_served = None, False

    def obtain(self, call: Call, device: str) -> Compiled:
        request = _Request(self._target, call, self._recipe, device)
        self._weights = weights = self._weights or weights_digest(self._target.module)
        request.record["source"] = self._recipe.digest(weights)
        self._open = [each for each in self._open if _agree(each[1], request.record, "source")]
        for engine, record, place in self._open:
            if place == device and _serves(record, request.record) and (compiled := request.pair_with(engine)):
                self._has_served = True
                return compiled
        compiled, record = self._load_or_build(request, weights)
        self._open.append((compiled.engine, record, device))
        self._has_served = True
        if len(self._open) == _MANY_ENGINES:
            advice = f"give `shapes` for sizes that vary and pass numbers that vary as tensors, or {USE_THE_BACKEND}"
            warnings.warn(f"{self._recipe.path} now has {_MANY_ENGINES} engines; {advice}", IngotWarning, stacklevel=2)
        return compiled

    def _load_or_build(self, request: _Request, weights: str) -> tuple[Compiled, Record]:
        main = self._recipe.path
        for path in *(_side_path(main, request.record | {"exact": exact}) for exact in (True, False)), main:
            engine, found = _load(path, self._recipe, request.device)
            if engine and _serves(found, request.record) and (compiled := request.pair_with(engine)):
                return compiled, found
            del engine
        _logger.info("building %s", main)
        compiled, record = self._build(request, weights)
        compiled.engine.save(self._make_room(record, found))
        return compiled, record

    def _make_room(self, record: Record, in_main: Mapping[str, Any]) -> Path:
        main = self._recipe.path
        if not _agree(record, dict(in_main), "source"):
            return main
        if self._has_served or in_main["call"] != record["call"]:
            return _side_path(main, record)
        if in_main["sizes"] != record["sizes"]:  # it is stale, or else right for other sizes
            main.replace(_side_path(main, dict(in_main)))
        return main

    def _build(self, request: _Request, weights: str) -> tuple[Compiled, Record]:
        _check_names(self._target, request)
        folder = self._recipe.path.parent
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".ingot-", dir=folder) as scratch:
            model = Path(scratch) / f"{type(self._target.module).__name__}.onnx"
            self._export(request, model)
            check_is_stateless(request.trace, weights)
            record = request.record | {"exact": False}
            try:
                return _build_for(request.ranges, model, request, record), record
            except Error as error:
                if not request.axes or error.code not in _REFUSALS:
                    raise
                cause = str(error)
            record["exact"] = True
            compiled = _build_for([{name: (s, s, s) for name, s in request.shapes.items()}], model, request, record)
        _logger.warning("%s serves only the sizes of this call, not all of `shapes`: %s", self._recipe.path, cause)
        return compiled, record

    def _export(self, request: _Request, model: Path) -> None:
        key = digest_of([request.record[name] for name in ("call", "trace", "sizes")])
        if key in self._weightless:
            write_with_weights(request.trace, self._weightless[key], model)
        elif weightless := write_onnx(request.trace, self._recipe.exporter, request.axes, model, keeps_graph=True)[1]:
            self._weightless[key] = weightless
