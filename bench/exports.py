"""Exports a workload to ONNX, with inputs and PyTorch's fp32 outputs to check an engine against.

Writes model.onnx (and external weights past 2 GiB), inputs.npz, expected.npz and build.json (precision and shape
ranges) to a subfolder of FOLDER, unless they are there and current, and prints the model's path.
"""

import argparse
import fcntl
import functools
import hashlib
import inspect
import json
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch

from bench.names import ALL
from bench.reference import Reference, workload


@dataclass(frozen=True)
class Export:
    model: Path
    precision: str
    shapes: dict
    own_folder: bool = True

    @property
    def size_bytes(self):
        """Of the graph and its external weights."""
        files = self.model.parent.iterdir() if self.own_folder else [self.model]
        return sum(file.stat().st_size for file in files if file.suffix not in (".npz", ".json"))

    @functools.cached_property
    def inputs(self):
        with np.load(self.model.with_name("inputs.npz")) as arrays:
            return dict(arrays)

    @functools.cached_property
    def expected(self):
        with np.load(self.model.with_name("expected.npz")) as arrays:
            return dict(arrays)


def _write(reference, folder, dynamo):
    inputs, axes = reference.example, reference.workload.DYNAMIC
    if dynamo:
        shapes = tuple(dict.fromkeys(axes.get(key, {}), torch.export.Dim.AUTO) for key in inputs)
        dynamic = {"dynamic_shapes": shapes} if axes else {}
    else:
        # The exporter's folding fails where a library's constants are on the host and its weights are not.
        dynamic = {"dynamic_axes": axes, "do_constant_folding": getattr(reference.workload, "FOLDS", True)}
    path = str(folder / "model.onnx")
    names = {"input_names": list(inputs), "output_names": list(reference.workload.OUTPUTS)}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        arguments = tuple(inputs.values())
        torch.onnx.export(
            reference.model, arguments, path, opset_version=20, dynamo=dynamo, verbose=False, **names, **dynamic
        )
    # The tracing exporter drops inputs that the model never reads.
    declared = [value.name for value in onnx.load(path, load_external_data=False).graph.input]
    np.savez(folder / "inputs.npz", **{key: inputs[key].cpu().numpy() for key in declared})
    np.savez(folder / "expected.npz", **{key: value.cpu().numpy() for key, value in reference.run(inputs).items()})


def export(name, size, parent, dynamo=False, reference=None):
    """Several processes may ask at once: one exports, and the others wait for it. `reference` saves making one."""
    module = workload(name)
    if name.lower().endswith(".onnx"):
        return Export(Path(name).resolve(), module.PRECISION, module.profile(size), own_folder=False)
    folder = Path(parent) / f"{name}-{size}-{'dynamo' if dynamo else 'traced'}"
    sources = b"".join(Path(file).read_bytes() for file in (module.__file__, inspect.getfile(Reference), __file__))
    source = f"{hashlib.sha256(sources).hexdigest()} {torch.__version__} {size == 'full' and torch.cuda.is_available()}"
    record = json.dumps({"precision": module.PRECISION, "shapes": module.profile(size), "source": source})
    stamp = folder / "build.json"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != record:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            _write(reference or Reference(name, size), folder, dynamo)
            stamp.write_text(record)
    return Export(folder / "model.onnx", module.PRECISION, module.profile(size))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.exports", description=__doc__)
    parser.add_argument("name", choices=ALL)
    parser.add_argument("size", choices=("tiny", "full"))
    parser.add_argument("parent", metavar="FOLDER", type=Path)
    parser.add_argument("--dynamo", action="store_true", help="use the torch.export-based exporter")
    print(export(**vars(parser.parse_args())).model)
