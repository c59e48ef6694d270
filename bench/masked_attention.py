"""Times masked attention beside cuDNN's on a GPU, in fp16, with 2,048 keys and heads of 128.

cuDNN is called through PyTorch, and gets padding as an additive mask that is made beforehand. Both run under a CUDA
graph. The exit status is 1 if Ingot is slower, or further from fp32 than 1.5 times cuDNN.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ingot.torch
from bench import timing
from bench.reference import error_bound, relative_error

HEAD = 128


class Case(NamedTuple):
    title: str
    batch: int
    heads: int
    key_heads: int
    is_causal: bool
    is_padded: bool


CASES = (
    Case("Causal", 1, 32, 32, True, False),
    Case("Causal", 8, 16, 16, True, False),
    Case("Causal, with 8 key heads", 4, 32, 8, True, False),
    Case("Padding", 4, 16, 16, False, True),
    Case("Both, as one computed mask", 4, 16, 16, True, True),
)


class Attention(nn.Module):
    """As a decoder exports it: key heads are repeated, and the mask is computed from the keys that are real."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case

    def mask(self, is_real: Tensor, dtype: torch.dtype) -> Tensor:
        seen, places = is_real[:, None, None], torch.arange(is_real.shape[1], device=is_real.device)
        seen = seen & (places <= places[:, None]) if self.case.is_causal else seen
        return torch.where(seen, 0.0, torch.finfo(torch.float16).min).to(dtype)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, is_real: Tensor | None = None) -> Tensor:
        repeats = self.case.heads // self.case.key_heads
        k, v = (x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) if repeats > 1 else x for x in (k, v))
        if is_real is None:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return F.scaled_dot_product_attention(q, k, v, self.mask(is_real, q.dtype))


def make_inputs(case: Case, keys: int, device: str) -> dict[str, Tensor]:
    """A padded batch has sequences of evenly spaced lengths, from all the keys down to half of them."""
    heads = {"q": case.heads, "k": case.key_heads, "v": case.key_heads}
    inputs = {name: torch.randn(case.batch, count, keys, HEAD, device=device).half() for name, count in heads.items()}
    lengths = torch.linspace(keys, keys / 2, case.batch, device=device)
    return inputs | ({"is_real": torch.arange(keys, device=device) < lengths[:, None]} if case.is_padded else {})


def build(case: Case, inputs: dict[str, Tensor], **options: object) -> ingot.Engine:
    with tempfile.TemporaryDirectory() as folder:
        path = ingot.torch.export(Attention(case), inputs, Path(folder) / "model.onnx")
        return ingot.build(path, exclude_tactics="cudnn.*", **options)


def compare(case: Case, keys: int, runs: int) -> bool:
    inputs, model = make_inputs(case, keys, "cuda"), Attention(case)
    q, k, v, *is_real = inputs.values()
    expected = model(q.float(), k.float(), v.float(), *is_real)
    engine = build(case, inputs, device="cuda")
    mask = model.mask(*is_real, q.dtype) if is_real else None

    def theirs() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, enable_gqa=case.heads > case.key_heads
            )

    def ours() -> Tensor:
        return next(iter(engine.run(inputs).values()))

    our_error, their_error = (relative_error(call(), expected) for call in (ours, theirs))
    our_us, their_us = (1e3 * timing.median_ms(timing.captured(call).replay, True, runs) for call in (ours, theirs))
    times = f"{our_us:.0f} | {their_us:.0f} | {our_error:.1e} / {their_error:.1e}"
    print(f"| {case.title} | {case.batch} x {case.heads} | {times} |", flush=True)
    return our_us <= their_us and our_error <= error_bound("fp16", their_error)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.masked_attention", description=__doc__)
    parser.add_argument("--keys", type=int, default=2048)
    parser.add_argument("--runs", type=int, default=30, help="timed runs")
    settings = parser.parse_args()
    torch.manual_seed(0)
    print(f"| Mask | Batch x heads | Ingot, us | cuDNN, us | Error: Ingot / cuDNN |\n{'| --- ' * 5}|")
    passed = [compare(case, settings.keys, settings.runs) for case in CASES]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
