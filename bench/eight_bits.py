"""What fp8 and int8 cost trained models, against fp32: an upscaler's PSNR, GPT-2's perplexity, MiniLM's cosines."""

import argparse
import math
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import ingot
import ingot.torch

PSNR_MIN_DB, ASKED_PSNR_DB, PERPLEXITY_RISE_MAX, COSINE_MIN = 41, 50, 0.03, 0.995
REFERENCE_SIDE, WINDOW_TOKENS, SENTENCE_TOKENS = 48, 256, 32

Arrays = dict[str, np.ndarray]
Result = tuple[str, ingot.Engine, str, bool]  # what was built, the engine, its figures, and whether they meet the goal


def _build(model: Path, inputs: Arrays, settings: argparse.Namespace, **options: Any) -> ingot.Engine:
    shapes = {name: x.shape for name, x in inputs.items()}
    options = {"device": settings.device, "level": settings.level, "shapes": shapes} | options
    return ingot.build(model, **options)


def _build_exact(model: Path, settings: argparse.Namespace) -> ingot.Engine:
    return ingot.build(model, device=settings.device.replace("reference", "cpu"), precision="fp32", level=0)


def _read_picture(path: Path, side: int, dtype: str) -> np.ndarray:
    pixels = np.asarray(Image.open(path).convert("RGB"))
    if side:
        top, left = (max(size - side, 0) // 2 for size in pixels.shape[:2])
        pixels = pixels[top : top + side, left : left + side]
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] / 255, dtype)


def _run_picture(engine: ingot.Engine, inputs: Arrays) -> np.ndarray:
    return engine.run(inputs)[engine.outputs[0].name].astype(np.float64)


def _psnr_db(found: np.ndarray, right: np.ndarray) -> float:
    return -10 * math.log10(np.mean((found.clip(0, 1) - right.clip(0, 1)) ** 2))


def upscaler(settings: argparse.Namespace) -> Iterator[Result]:
    """Every other picture is a sample and the rest are judged, and then the reverse."""
    exact = _build_exact(settings.upscaler, settings)
    ((name, dtype, _),), files = exact.inputs, sorted(settings.pictures.iterdir())
    pictures = [{name: _read_picture(path, settings.side, dtype)} for path in files]
    right = [_run_picture(exact, picture) for picture in pictures]
    sizes = np.array([picture[name].shape for picture in pictures])
    shapes = {name: [tuple(map(int, bound)) for bound in (sizes.min(0), sizes[0], sizes.max(0))]}
    for precision in settings.precision:
        for first in (0, 1):
            # The relative error at which the brightest sample has the PSNR that is asked for.
            limit = 10 ** (-ASKED_PSNR_DB / 20) / max(np.sqrt(np.mean(y**2)) for y in right[first::2])
            for max_error, goal in ((None, PSNR_MIN_DB), (limit, ASKED_PSNR_DB)):
                options = {"precision": precision, "samples": pictures[first::2], "max_error": max_error}
                engine = _build(settings.upscaler, {}, settings, shapes=shapes, **options)
                judged = range(1 - first, len(files), 2)
                found = {files[i].stem: _psnr_db(_run_picture(engine, pictures[i]), right[i]) for i in judged}
                figures = ", ".join(f"{stem} {psnr:.1f} dB" for stem, psnr in found.items())
                label = f"{precision}, max_error {max_error:.2g}" if max_error else precision
                yield label, engine, figures, min(found.values()) >= goal


def _sentences(settings: argparse.Namespace) -> list[str]:
    text = settings.text.read_text() if settings.text else " ".join(topics[name] for name in sorted(topics))
    sentences = re.split(r"(?<=\.) ", " ".join(text.split()))
    return list(dict.fromkeys(each for each in sentences if re.fullmatch(r"[A-Z][A-Za-z ,;\u2019'-]{60,}\.", each)))


def _export(name: str, inputs: Arrays, settings: argparse.Namespace) -> Path:
    from bench import pretrained

    path = settings.work / f"{name}_{'x'.join(map(str, inputs['input_ids'].shape))}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        module = pretrained.load(pretrained.MODELS[name], random_weights=False)
        ingot.torch.export(module, {key: torch.from_numpy(x) for key, x in inputs.items()}, path)
    return path


def _tokenizer(name: str) -> Any:
    import transformers

    from bench import pretrained

    return transformers.AutoTokenizer.from_pretrained(pretrained.MODELS[name].repository)


def _text_engines(model: Path, sample: Arrays, settings: argparse.Namespace) -> Iterator[tuple[str, ingot.Engine]]:
    for precision in settings.precision:
        samples = [sample] if settings.text_samples or settings.text_error else []
        options = {"samples": samples, "max_error": settings.text_error} if samples else {}
        yield precision, _build(model, sample, settings, precision=precision, **options)


def _perplexity(engine: ingot.Engine, windows: list[Arrays]) -> float:
    losses = []
    for window in windows:
        logits, tokens = torch.from_numpy(engine.run(window)["logits"]), torch.from_numpy(window["input_ids"])
        losses.append(F.cross_entropy(logits[0, :-1], tokens[0, 1:]).item())
    return math.exp(np.mean(losses))


def gpt2(settings: argparse.Namespace) -> Iterator[Result]:
    """The window after those that are judged is the sample, if one is wanted."""
    tokens = _tokenizer("gpt2")(" ".join(_sentences(settings)))["input_ids"]
    rows = np.array(tokens[: (settings.windows + 1) * WINDOW_TOKENS], np.int64).reshape(-1, 1, WINDOW_TOKENS)
    *windows, sample = ({"input_ids": row, "attention_mask": np.ones_like(row)} for row in rows)
    model = _export("gpt2", sample, settings)
    right = _perplexity(_build_exact(model, settings), windows)
    for label, engine in _text_engines(model, sample, settings):
        found = _perplexity(engine, windows)
        rise = found / right - 1
        yield label, engine, f"perplexity {found:.2f} against {right:.2f}, {rise:+.1%}", rise < PERPLEXITY_RISE_MAX


def _embed(engine: ingot.Engine, inputs: Arrays) -> torch.Tensor:
    """As sentence-transformers does: the mean over the tokens that are not padding, at unit length."""
    states = engine.run(inputs)["last_hidden_state"] * inputs["attention_mask"][..., None]
    return F.normalize(torch.from_numpy(states).double().sum(1))


def minilm(settings: argparse.Namespace) -> Iterator[Result]:
    """As many sentences again are the sample, if one is wanted."""
    tokenizer, sentences, count = _tokenizer("minilm"), _sentences(settings), settings.sentences
    how = {"padding": "max_length", "max_length": SENTENCE_TOKENS, "truncation": True, "return_tensors": "np"}
    inputs, sample = (dict(tokenizer(sentences[start : start + count], **how)) for start in (0, count))
    model = _export("minilm", sample, settings)
    right = _embed(_build_exact(model, settings), inputs)
    for label, engine in _text_engines(model, sample, settings):
        cosines = (_embed(engine, inputs) * right).sum(1)
        yield label, engine, f"cosine {cosines.mean():.4f}, lowest {cosines.min():.4f}", cosines.min() >= COSINE_MIN


CHECKS = {check.__name__: check for check in (upscaler, gpt2, minilm)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.eight_bits", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"of {', '.join(CHECKS)}; all by default")
    add("--device", choices=("cpu", "cuda", "reference"), default="cuda" if torch.cuda.is_available() else "reference")
    add("--precision", nargs="+", default=["fp8", "int8"])
    add("--level", type=int, default=0, help="the builds' level of tuning")
    add("--upscaler", type=Path, metavar="MODEL.onnx", help="a trained upscaler of RGB pictures")
    add("--pictures", type=Path, metavar="FOLDER", help="two or more")
    add("--side", type=int, help=f"of each picture's central square; 0 for all of it. {REFERENCE_SIDE} on reference")
    add("--text", type=Path, help="English prose; by default the sentences of Python's language reference")
    add("--windows", type=int, default=4, help=f"of {WINDOW_TOKENS} tokens, for GPT-2")
    add("--sentences", type=int, default=32, help="for MiniLM")
    add("--text-samples", action="store_true", help="calibrate the text models too")
    add("--text-error", type=float, metavar="E", help="build the text models with this max_error")
    add("--work", type=Path, default=Path("build/eight_bits"), help="where the exports are kept")
    settings = parser.parse_args()
    settings.names = settings.names or list(CHECKS)
    if unknown := set(settings.names) - CHECKS.keys():
        parser.error(f"there is no model '{min(unknown)}'")
    if "upscaler" in settings.names and not (settings.upscaler and settings.pictures):
        parser.error("the upscaler needs --upscaler and --pictures")
    if settings.side is None:
        settings.side = REFERENCE_SIDE if settings.device == "reference" else 0
    return settings


def main() -> int:
    settings, good = parse_arguments(), True
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", ingot.IngotWarning)
    for name in settings.names:
        for label, engine, figures, met in CHECKS[name](settings):
            types = Counter(layer["type"] for layer in engine.describe()["layers"])
            layers = ", ".join(f"{count} {kind}" for kind, count in types.most_common())
            print(f"{name}, {label}: {figures}; layers: {layers}  {'ok' if met else 'MISSED'}", flush=True)
            good &= bool(met)
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
