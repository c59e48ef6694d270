"""Times one step of a whole diffusion transformer, with random bf16 weights, on a GPU.

Prints one line of JSON for each figure. Run it twice to see a cold start and then a later process, and with
--backend inductor for torch.compile's default.
"""

import argparse
import json
import os
import sys
import time

import diffusers
import psutil
import torch
from peft import LoraConfig

from bench import host_memory, timing
from bench.reference import relative_error

DTYPE = torch.bfloat16


def flux(full):
    """FLUX.1 on a 1024x1024 picture."""
    sizes = {} if full else {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 1}
    side, words = (64, 512) if full else (4, 8)
    places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(side).to(DTYPE)] * 2)
    inputs = [torch.randn(1, side * side, 64), torch.randn(1, words, 4096), torch.randn(1, 768), torch.tensor([0.5])]
    return diffusers.FluxTransformer2DModel(**sizes), [*inputs, places, torch.zeros(words, 3)]


def wan(full):
    """Wan 2.1 at 1.3 B on 81 frames of 480x832."""
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=12 if full else 1, ffn_dim=8960, num_layers=30 if full else 2
    )
    latent = torch.randn(1, 16, *((21, 60, 104) if full else (2, 4, 4)))
    return model, [latent, torch.tensor([500]), torch.randn(1, 512 if full else 8, 4096)]


def tell(**figures):
    print(json.dumps(figures), flush=True)


def gpu_mib():
    """What the whole card holds, as Ingot's memory is not PyTorch's."""
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return (total - free) >> 20


def change_lora(model, step, on_gpu):
    config = LoraConfig(r=16, lora_alpha=16, init_lora_weights=False, target_modules=["to_q", "to_k", "to_v"])
    changes = {
        "load": lambda: model.add_adapter(config, "style"),
        "first_scale": lambda: model.set_adapters("style", 0.5),
        "next_scale": lambda: model.set_adapters("style", 0.7),
        "values": lambda: [x.mul_(0.5) for name, x in model.named_parameters() if "lora_B" in name],
        "fuse_and_unload": lambda: (model.fuse_lora(), model.unload_lora()),
    }
    for name, change in changes.items():
        change()
        first, later = (timing.wall_ms(step, on_gpu) / 1e3 for _ in range(2))
        tell(lora=name, added_s=first - later, step_ms=1e3 * later)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.diffusion", description=__doc__)
    parser.add_argument("name", choices=("flux", "wan"))
    parser.add_argument("--backend", default="ingot")
    parser.add_argument("--whole", action="store_true", help="compile the model as one graph, not its repeated blocks")
    parser.add_argument(
        "--dynamic", action="store_true", help="trace once for all sizes, and for all of a LoRA's scales"
    )
    parser.add_argument("--lora", action="store_true", help="then time changes to a LoRA")
    parser.add_argument("--size", choices=("tiny", "full"), default="full")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    settings = parser.parse_args()
    on_gpu = settings.device == "cuda"
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    torch.set_default_dtype(DTYPE)
    with torch.device(settings.device):
        model, inputs = {"flux": flux, "wan": wan}[settings.name](settings.size == "full")
    torch.set_default_dtype(torch.float32)
    model.eval()

    def step():
        return model(*inputs, return_dict=False)[0]

    expected = step()
    tell(eager_step_ms=timing.median_ms(step, on_gpu, 3), eager_gpu_mib=gpu_mib())
    torch.cuda.empty_cache()
    compile_model = model.compile if settings.whole else model.compile_repeated_blocks
    compile_model(backend=settings.backend, dynamic=settings.dynamic or None)
    process = psutil.Process(os.getpid())
    resident, written, start = host_memory.reset_peak(), process.io_counters().write_bytes, time.perf_counter()
    distance = relative_error(step(), expected)
    tell(first_step_s=time.perf_counter() - start, distance_from_eager=distance)
    tell(added_host_mib=(host_memory.peak_bytes() - resident) >> 20)
    tell(written_mib=(process.io_counters().write_bytes - written) >> 20)
    tell(step_ms=timing.median_ms(step, on_gpu, 5), gpu_mib=gpu_mib())
    if settings.lora:
        change_lora(model, step, on_gpu)


if __name__ == "__main__":
    sys.exit(main())
