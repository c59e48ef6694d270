"""Draws the ratios in the JSON files of `python -m bench` as a bar chart in SVG. Later files win for a workload."""

import argparse
import json
import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from xml.sax.saxutils import escape

from bench import report

_WIDTH, _NAMES, _MARGIN, _TOP, _ROW, _BAR = 720, 160, 50, 52, 22, 14
# Each has a contrast of at least 4 to 1 with both a white page and a nearly black one.
_INK, _FILL = "#767b82", "#3b7dd8"


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def bar_chart(ratios: Mapping[str, float], title: str) -> str:
    """The highest first, with a line at each whole ratio. The one at 1 is solid."""
    most, bottom = math.ceil(max(ratios.values())), _TOP + _ROW * len(ratios)
    unit, height = (_WIDTH - _NAMES - _MARGIN) / most, bottom + 28
    summary = f"Geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios.values()):.2f}"
    parts = [f"<title>{escape(title)}</title>", _text(_NAMES, 18, title), _text(_NAMES, 38, summary)]
    for tick in range(1, most + 1):
        x, style = _NAMES + tick * unit, "" if tick == 1 else ' stroke-opacity="0.3"'
        parts += [f'<path d="M{x:.1f} {_TOP - 4}V{bottom}" stroke="{_INK}"{style}/>']
        parts += [_text(x, bottom + 18, f"{tick}x", "middle")]
    for row, (name, ratio) in enumerate(sorted(ratios.items(), key=lambda item: -item[1])):
        y = _TOP + row * _ROW
        parts += [f'<rect x="{_NAMES}" y="{y}" width="{ratio * unit:.1f}" height="{_BAR}" fill="{_FILL}"/>']
        parts += [_text(_NAMES - 8, y + 12, name, "end"), _text(_NAMES + ratio * unit + 6, y + 12, f"{ratio:.2f}")]
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    style = f'font-family="sans-serif" font-size="14" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="FILE.json")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.svg")
    parser.add_argument("--title", default="Ingot's speed over PyTorch's best")
    settings = parser.parse_args()
    ratios = {}
    for path in settings.results:
        ratios |= report.ratios(json.loads(path.read_text()))
    if not ratios:
        parser.error("no workload there was timed beside its peer")
    settings.output.write_text(bar_chart(ratios, settings.title))


if __name__ == "__main__":
    main()
