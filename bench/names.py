"""The workloads of `python -m bench`. This imports nothing large."""

# Roughly the seconds that each takes to export or to compile in PyTorch, so that the longest can start first.
PREPARATION_S = {
    "video_unet": 200,
    "video_tokenizer": 70,
    "vae_encoder": 35,
    "upscaler_rrdb": 90,
    "upscaler_compact": 15,
    "upscaler_span": 20,
    "motion_denoiser": 40,
    "motion_decoder": 20,
    "wan_transformer": 45,
    "wan_decoder": 210,
    "flux_transformer": 50,
    "sdxl_unet": 120,
    "image_decoder": 45,
    "swinir": 80,
    "hat": 75,
    "real_plksr": 30,
    "nafnet": 65,
    "depth_anything": 55,
    "t5_encoder": 20,
    "qwen3_encoder": 30,
    "sana_transformer": 40,
    "dc_ae_decoder": 55,
    "ltx_decoder": 50,
    "dat": 85,
    "mosr": 25,
}
ALL = tuple(PREPARATION_S)
