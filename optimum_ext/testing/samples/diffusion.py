"""Sample denoisers and autoencoders, and one whole pipeline."""

from __future__ import annotations  # naming a class of diffusers imports it, which a language model never needs

import diffusers as D

from .common import randomized, tokenizer
from .language import text_encoder


def unet(**changes: object) -> D.ModelMixin:
    settings = {
        "sample_size": 8,
        "block_out_channels": (16, 40),
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "attention_head_dim": (2, 5),
        "cross_attention_dim": 48,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    return randomized(D.UNet2DConditionModel(**(settings | changes)))


def controlnet(base: D.ModelMixin) -> D.ModelMixin:
    """Build a ControlNet for the UNet `base`."""
    return randomized(D.ControlNetModel.from_unet(base, conditioning_embedding_out_channels=(4, 8)), seed=3)


def vae() -> D.ModelMixin:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return randomized(D.AutoencoderKL(block_out_channels=(8, 16), norm_num_groups=4, sample_size=16, **blocks))


def video_vae(family: str = "Wan", **changes: object) -> D.ModelMixin:
    """Build the causal VAE of "Wan" or "QwenImage", with two levels."""
    settings = {"base_dim": 4, "z_dim": 4, "num_res_blocks": 1, "dim_mult": [1, 2], "temperal_downsample": [True]}
    model = randomized(getattr(D, f"AutoencoderKL{family}")(**(settings | changes)))
    model.spatial_compression_ratio = 2 ** len(model.temperal_downsample) * (model.config.get("patch_size") or 1)
    return model


def sana(**changes: object) -> D.ModelMixin:
    settings = {
        "in_channels": 4,
        "out_channels": 4,
        "num_attention_heads": 3,
        "attention_head_dim": 8,
        "num_layers": 2,
        "num_cross_attention_heads": 2,
        "cross_attention_head_dim": 12,
        "cross_attention_dim": 24,
        "caption_channels": 48,
        "sample_size": 32,
        "qk_norm": "rms_norm_across_heads",
    }
    return randomized(D.SanaTransformer2DModel(**(settings | changes)))


def flux(**changes: object) -> D.ModelMixin:
    sizes = {"attention_head_dim": 16, "num_attention_heads": 4, "joint_attention_dim": 32, "pooled_projection_dim": 48}
    settings = {"in_channels": 16, "axes_dims_rope": (4, 4, 8), "num_layers": 1, "num_single_layers": 1, **sizes}
    return randomized(D.FluxTransformer2DModel(**(settings | changes)))


def flux2(**changes: object) -> D.ModelMixin:
    sizes = {"attention_head_dim": 16, "num_attention_heads": 4, "joint_attention_dim": 3 * 48, "mlp_ratio": 2.0}
    settings = {"in_channels": 16, "axes_dims_rope": (4, 4, 4, 4), "num_layers": 1, "num_single_layers": 2, **sizes}
    return randomized(D.Flux2Transformer2DModel(**(settings | changes)))


def z_image(**changes: object) -> D.ModelMixin:
    sizes = {"dim": 64, "n_heads": 4, "n_kv_heads": 4, "cap_feat_dim": 48, "axes_dims": [4, 4, 8]}
    settings = {"in_channels": 4, "n_layers": 2, "n_refiner_layers": 1, **sizes}
    return randomized(D.ZImageTransformer2DModel(**(settings | changes)))


def sd3() -> D.ModelMixin:
    """Build SD3.5 Medium's design: norms on queries and keys, and a second attention in the first block."""
    sizes = {"attention_head_dim": 6, "num_attention_heads": 4, "caption_projection_dim": 24, "sample_size": 8}
    widths = {"in_channels": 4, "out_channels": 4, "joint_attention_dim": 56, "pooled_projection_dim": 48}
    newer = {"qk_norm": "rms_norm", "dual_attention_layers": (0,), "pos_embed_max_size": 16}
    return randomized(D.SD3Transformer2DModel(num_layers=2, **sizes, **widths, **newer))


def qwen_image(**changes: object) -> D.ModelMixin:
    sizes = {"attention_head_dim": 16, "num_attention_heads": 4, "joint_attention_dim": 48, "axes_dims_rope": (4, 4, 8)}
    settings = {"in_channels": 16, "out_channels": 4, "num_layers": 2, **sizes}
    return randomized(D.QwenImageTransformer2DModel(**(settings | changes)))


def wan(seed: int = 0, **changes: object) -> D.ModelMixin:
    sizes = {"num_attention_heads": 4, "attention_head_dim": 12, "text_dim": 32, "freq_dim": 16, "ffn_dim": 37}
    settings = {"in_channels": 4, "out_channels": 4, "num_layers": 2, "rope_max_seq_len": 128, **sizes, **changes}
    return randomized(D.WanTransformer3DModel(**settings), seed)


def scheduler() -> D.DDIMScheduler:
    return D.DDIMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False, steps_offset=1
    )


def stable_diffusion() -> D.StableDiffusionPipeline:
    parts = (vae(), text_encoder(), tokenizer(model_max_length=20), unet(), scheduler())
    return D.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
