"""Six more published architectures, of families that the other workloads lack. They are made as in `published`."""

from collections.abc import Callable

import torch

from models.published import Made, Positional, restorer


def qwen3_encoder(full: bool) -> Made:
    """Qwen3-4B as the text model of Z-Image, 4 blocks of 36, on two prompts padded to 512 tokens: a causal mask."""
    import transformers

    config = transformers.Qwen3Config(
        vocab_size=1000, hidden_size=2560 if full else 128, intermediate_size=9728 if full else 256,
        num_attention_heads=32 if full else 4, num_key_value_heads=8 if full else 2, head_dim=128 if full else 32,
        num_hidden_layers=4 if full else 2, use_cache=False,
    )  # fmt: skip
    length = 512 if full else 24
    mask = torch.arange(length) < torch.tensor([[3 * length // 4], [length // 4]])
    inputs = {"ids": torch.randint(3, 1000, (2, length)), "mask": mask.long()}
    return Positional(transformers.Qwen3Model(config), lambda m, *x: m(*x)[0]), inputs


def sana_transformer(full: bool) -> Made:
    """Sana at 1.6 B, 3 blocks of 20, on a guided pair at 1024x1024: linear attention and gated convolutions."""
    from diffusers import SanaTransformer2DModel

    narrow = {"num_attention_heads": 7, "num_cross_attention_heads": 2, "cross_attention_dim": 224}
    net = SanaTransformer2DModel(num_layers=3) if full else SanaTransformer2DModel(num_layers=1, **narrow)
    side, words = (32, 300) if full else (6, 10)
    inputs = {"latent": torch.randn(2, 32, side, side), "text": torch.randn(2, words, 2304)}
    mask = torch.arange(words) < torch.tensor([[words // 2], [words // 5]])
    inputs |= {"step": torch.tensor([500, 500]), "mask": mask.long()}
    return Positional(net, lambda m, z, text, step, mask: m(z, text, step, encoder_attention_mask=mask).sample), inputs


def dc_ae_decoder(full: bool) -> Made:
    """Sana's DC-AE, which compresses 32 times, with 1 block of 3 at each level, decoding 1024x1024."""
    from diffusers import AutoencoderDC

    widths = (128, 256, 512, 512, 1024, 1024) if full else (16, 32, 64, 64, 128, 128)
    net = AutoencoderDC(
        encoder_block_out_channels=(32,) * 6, encoder_layers_per_block=(1,) * 6,
        decoder_block_out_channels=widths, decoder_layers_per_block=(1,) * 6, upsample_block_type="interpolate",
        decoder_block_types=("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
    )  # fmt: skip
    side = 32 if full else 2
    return Positional(net.decoder), {"latent": torch.randn(1, 32, side, side)}


def ltx_decoder(full: bool) -> Made:
    """LTX-Video's VAE, with 1 block of 3 or 4 at each level, decoding 49 frames of 512x768."""
    from diffusers.models.autoencoders.autoencoder_kl_ltx import LTXVideoDecoder3d

    widths = (128, 256, 512, 512) if full else (16, 32, 64, 64)
    net = LTXVideoDecoder3d(block_out_channels=widths, layers_per_block=(1,) * 5, inject_noise=(False,) * 5)
    return Positional(net), {"latent": torch.randn(1, 128, *((7, 16, 24) if full else (2, 2, 3)))}


def dat(full: bool) -> Made:
    """DAT, 1 group of 4: attention in shifted windows of 8x32 and across channels, each beside a convolution."""
    sizes = {"embed_dim": 180, "depth": [4], "num_heads": [6], "split_size": [8, 32], "expansion_factor": 4}
    side = 256 if full else 32
    return restorer("DAT", side, img_size=side, upscale=2, **sizes)


def mosr(full: bool) -> Made:
    """MoSR, 8 blocks of 24: gated blocks of ConvNeXt's kind, with 7x7 depthwise convolutions."""
    return restorer("MoSR", 512 if full else 32, n_block=8 if full else 2, upscale=2)


_PRECISIONS = {
    qwen3_encoder: "bf16",
    sana_transformer: "bf16",
    dc_ae_decoder: "bf16",
    ltx_decoder: "bf16",
    dat: "fp16",
    mosr: "fp16",
}
MODELS: dict[str, Callable[[bool], Made]] = {make.__name__: make for make in _PRECISIONS}
PRECISION = {make.__name__: precision for make, precision in _PRECISIONS.items()}
