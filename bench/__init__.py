"""Benchmarks of Ingot beside PyTorch and ONNX Runtime: `python -m bench --help`."""

import os
import sys
from pathlib import Path

BUILD = Path(os.environ.get("INGOT_BUILD", Path(__file__).resolve().parent.parent / "build")).resolve()
sys.path.insert(0, str(BUILD / "python"))  # without a build, an installed Ingot is timed
