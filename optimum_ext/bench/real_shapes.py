"""Build published configurations with random weights, for timing without a download."""

import math
from collections.abc import Callable

import diffusers as D
import torch
import transformers as T
from accelerate import init_empty_weights

from .. import backends
from ..testing import samples

_HOST = torch.device("cpu")
_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20}
_VIT_L_336 = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}
_SDXL_UNET = {
    "sample_size": 128,
    "block_out_channels": (320, 640, 1280),
    "transformer_layers_per_block": (1, 2, 10),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}


def _with_random_weights(build: Callable[[], samples.Model], dtype: torch.dtype, device: torch.device) -> samples.Model:
    """Build a model and fill its weights.

    Billions of fresh random numbers would take minutes, so weights are cut from one pool, which is the same every time.
    """
    with init_empty_weights():
        model = build()
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(1_000_003, generator=generator)
    pool = pool if backends.of(device).graphs.compiles_each_shape else pool.to(device)
    for module in model.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            values = pool.roll(int(torch.randint(len(pool), (), generator=generator)))[: empty.numel()]
            if empty.ndim > 1:
                values = values * empty[0].numel() ** -0.5
            elif name == "weight":  # a norm's scale
                values = values * 0.02 + 1
            else:
                values = values * 0.02
            values = values.to(dtype).repeat(math.ceil(empty.numel() / len(values)))[: empty.numel()]
            setattr(module, name, torch.nn.Parameter(values.view(empty.shape).clone()))
    return model.eval()


def clip(dtype: torch.dtype, device: torch.device = _HOST) -> T.CLIPModel:
    """Build CLIP ViT-L/14-336."""
    config = T.CLIPConfig(text_config=dict(_CLIP_L), vision_config=dict(_VIT_L_336), projection_dim=768)
    return _with_random_weights(lambda: T.CLIPModel(config), dtype, device)


def _mistral_7b() -> T.MistralConfig:
    return T.MistralConfig(vocab_size=32064, sliding_window=None, rope_theta=1e6, max_position_embeddings=32768)


def mistral(dtype: torch.dtype, device: torch.device) -> T.MistralForCausalLM:
    return _with_random_weights(lambda: T.MistralForCausalLM(_mistral_7b()), dtype, device)


def llava_next_mistral(dtype: torch.dtype, device: torch.device = _HOST) -> T.LlavaNextForConditionalGeneration:
    config = T.LlavaNextConfig(vision_config=T.CLIPVisionConfig(**_VIT_L_336), text_config=_mistral_7b())
    return _with_random_weights(lambda: T.LlavaNextForConditionalGeneration(config), dtype, device)


def qwen2_5_vl(
    dtype: torch.dtype, device: torch.device = _HOST, tower_depth: int = 8
) -> T.Qwen2_5_VLForConditionalGeneration:
    """Build the 3B model at its real widths, with some of its tower's 32 layers and 4 of its decoder's 36."""
    vision = {"depth": tower_depth, "fullatt_block_indexes": [tower_depth - 1]}
    vision |= {"hidden_size": 1280, "intermediate_size": 3420}
    text = {"num_hidden_layers": 4, "hidden_size": 2048, "intermediate_size": 11008, "vocab_size": 151936}
    text_heads = {"num_attention_heads": 16, "num_key_value_heads": 2}
    rotary = {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    config = T.Qwen2_5_VLConfig(
        vision_config={**vision, "out_hidden_size": 2048},
        text_config={**text, **text_heads, **rotary},
        vision_start_token_id=151652,
    )
    return _with_random_weights(lambda: T.Qwen2_5_VLForConditionalGeneration(config), dtype, device)


def qwen3_5(dtype: torch.dtype, device: torch.device) -> T.PreTrainedModel:
    """Build the 2B model at its real widths, with 4 of the 24 layers of its tower and of its decoder."""
    vision = {"depth": 4, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
    text = {"num_hidden_layers": 4, "hidden_size": 2048, "intermediate_size": 6144}
    text |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    config = T.Qwen3_5Config(vision_config=vision, text_config=text)
    return _with_random_weights(lambda: T.Qwen3_5ForConditionalGeneration(config), dtype, device)


def qwen3_moe(dtype: torch.dtype, device: torch.device) -> T.Qwen3MoeForCausalLM:
    """Build Qwen3-30B-A3B with 2 of its 48 layers. The vocabulary is cut alike, so that the head keeps its share."""
    config = T.Qwen3MoeConfig(num_hidden_layers=2, vocab_size=151936 * 2 // 48, head_dim=128, norm_topk_prob=True)
    model = _with_random_weights(lambda: T.Qwen3MoeForCausalLM(config), dtype, device)
    for name, weight in model.named_parameters():
        if ".experts." in name:  # scaled for a whole stack, they would be too small to show in the answer
            weight.data *= 32
    return model


def _vae(dtype: torch.dtype, device: torch.device, **changes: float) -> D.AutoencoderKL:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    sizes = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
    return _with_random_weights(lambda: D.AutoencoderKL(**sizes, **blocks, **changes), dtype, device)


def _t5_xxl(dtype: torch.dtype, device: torch.device) -> T.T5EncoderModel:
    """Build T5-XXL with one of its 24 layers, and a small vocabulary."""
    config = T.T5Config(
        vocab_size=samples.VOCABULARY,
        d_model=4096,
        d_ff=10240,
        num_heads=64,
        num_layers=1,
        feed_forward_proj="gated-gelu",
    )
    return _with_random_weights(lambda: T.T5EncoderModel(config), dtype, device)


def flux(dtype: torch.dtype, device: torch.device, depth: int) -> D.FluxPipeline:
    """Build FLUX.1-dev at its real widths, with `depth` of its 19 double blocks and twice as many of its 38 single
    ones.
    """
    layers = {"num_layers": depth, "num_single_layers": 2 * depth}
    transformer = _with_random_weights(lambda: D.FluxTransformer2DModel(guidance_embeds=True, **layers), dtype, device)
    clip = _with_random_weights(lambda: T.CLIPTextModel(T.CLIPTextConfig(**_CLIP_L)), dtype, device)
    vae = _vae(dtype, device, latent_channels=16, shift_factor=0.1159)
    tokenizer = samples.tokenizer(model_max_length=77)
    scheduler = D.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return D.FluxPipeline(scheduler, vae, clip, tokenizer, _t5_xxl(dtype, device), tokenizer, transformer)


def kontext(dtype: torch.dtype, device: torch.device, depth: int) -> D.FluxKontextPipeline:
    return D.FluxKontextPipeline(**flux(dtype, device, depth).components)


def _qwen3_4b(dtype: torch.dtype, device: torch.device) -> T.Qwen3ForCausalLM:
    """Build Qwen3-4B with 3 of its 36 layers. The vocabulary is cut alike, so that the head keeps its share."""
    widths = {"hidden_size": 2560, "intermediate_size": 9728, "num_key_value_heads": 8}
    config = T.Qwen3Config(num_hidden_layers=3, vocab_size=151936 * 3 // 36, **widths)
    return _with_random_weights(lambda: T.Qwen3ForCausalLM(config), dtype, device)


def _chat_tokenizer() -> T.PreTrainedTokenizerFast:
    return samples.tokenizer(chat_template="{{ messages[0]['content'] }}")


def klein(dtype: torch.dtype, device: torch.device, depth: int) -> D.DiffusionPipeline:
    """Build FLUX.2 klein 4B at its real widths, with `depth` of its 5 double blocks and four single ones to each."""
    layers = {"num_layers": depth, "num_single_layers": 4 * depth}
    widths = {"num_attention_heads": 24, "joint_attention_dim": 3 * 2560, "guidance_embeds": False}
    transformer = _with_random_weights(lambda: D.Flux2Transformer2DModel(**layers, **widths), dtype, device)
    vae = _with_random_weights(D.AutoencoderKLFlux2, dtype, device)
    scheduler = D.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    text = _qwen3_4b(dtype, device)
    return D.Flux2KleinPipeline(scheduler, vae, text, _chat_tokenizer(), transformer, is_distilled=True)


def z_image(dtype: torch.dtype, device: torch.device, depth: int) -> D.DiffusionPipeline:
    """Build Z-Image at its real widths, with twice `depth` of its 30 blocks, and one of the 2 in each refiner."""
    layers = {"n_layers": 2 * depth, "n_refiner_layers": 1}
    transformer = _with_random_weights(lambda: D.ZImageTransformer2DModel(**layers), dtype, device)
    vae = _vae(dtype, device, latent_channels=16, shift_factor=0.1159)
    scheduler = D.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return D.ZImagePipeline(scheduler, vae, _qwen3_4b(dtype, device).model, _chat_tokenizer(), transformer)


def sd3_5(dtype: torch.dtype, device: torch.device, depth: int) -> D.StableDiffusion3Pipeline:
    """Build SD3.5 Large at its real widths, with three times `depth` of its 38 blocks, and 2 layers in each CLIP."""
    sizes = {"num_attention_heads": 38, "caption_projection_dim": 2432, "pos_embed_max_size": 192}
    transformer = _with_random_weights(
        lambda: D.SD3Transformer2DModel(num_layers=3 * depth, qk_norm="rms_norm", **sizes), dtype, device
    )

    def clip(widths: dict[str, int]) -> T.CLIPTextModelWithProjection:
        config = T.CLIPTextConfig(**widths | {"num_hidden_layers": 2}, projection_dim=widths["hidden_size"])
        return _with_random_weights(lambda: T.CLIPTextModelWithProjection(config), dtype, device)

    vae = _vae(dtype, device, latent_channels=16, shift_factor=0.0609)
    tokenizer = samples.tokenizer(model_max_length=77)
    encoders = (clip(_CLIP_L), tokenizer, clip(_CLIP_G), tokenizer, _t5_xxl(dtype, device), tokenizer)
    return D.StableDiffusion3Pipeline(transformer, D.FlowMatchEulerDiscreteScheduler(shift=3.0), vae, *encoders)


def stable_diffusion(dtype: torch.dtype, xl: bool = False, device: torch.device = _HOST) -> D.DiffusionPipeline:
    """Build SD 1.5, or SDXL."""
    vae = _vae(dtype, device)
    unet = _with_random_weights(
        lambda: D.UNet2DConditionModel(**(_SDXL_UNET if xl else {"sample_size": 64, "cross_attention_dim": 768})),
        dtype,
        device,
    )
    text = _with_random_weights(lambda: T.CLIPTextModel(T.CLIPTextConfig(**_CLIP_L)), dtype, device)
    tokenizer = samples.tokenizer(model_max_length=77)
    scheduler = samples.scheduler()
    if not xl:
        return D.StableDiffusionPipeline(
            vae, text, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
        )
    large = _with_random_weights(
        lambda: T.CLIPTextModelWithProjection(T.CLIPTextConfig(**_CLIP_G, projection_dim=1280)), dtype, device
    )
    return D.StableDiffusionXLPipeline(vae, text, large, tokenizer, tokenizer, unet, scheduler, add_watermarker=False)
