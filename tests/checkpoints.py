"""Folders as the hub would hold them, with random weights."""

import functools
import importlib
import inspect
import json

import diffusers as D
import torch
import transformers as T
from tokenizers import Regex, Tokenizer, normalizers

from optimum_ext.compat import accepts
from optimum_ext.compat.transformers_processors import NoVideos, processor_class, without_videos
from optimum_ext.testing import samples
from optimum_ext.testing.samples import t5, tokenizer

TEMPLATE = (
    "{% for message in messages %}USER: {% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}<image>{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endfor %} ASSISTANT:"
)


SQUARE = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
LLAVA = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}


def llava_processor():
    return T.LlavaProcessor(T.CLIPImageProcessor(**SQUARE), tokenizer(), chat_template=TEMPLATE, **LLAVA)


def llava_next_processor():
    images = T.LlavaNextImageProcessor(**SQUARE, image_grid_pinpoints=samples.PINPOINTS)
    return T.LlavaNextProcessor(images, tokenizer(), chat_template=TEMPLATE, **LLAVA)


def tiling_image_processor(family):
    """Idefics3's or SmolVLM's, for PIL."""
    processor_class(family.lower())  # which makes it reachable on every release
    package = getattr(T.models, family.lower())
    kind = getattr(package, f"{family}ImageProcessorPil", None) or getattr(package, f"{family}ImageProcessor")
    return kind(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})


def idefics3_processor():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    words = tokenizer(["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles])
    images = tiling_image_processor("Idefics3")
    return T.Idefics3Processor(images, words, image_seq_len=4, chat_template=TEMPLATE)


def llava_next(folder, model=None):
    (model or samples.vlm("llava_next")).save_pretrained(folder)
    llava_next_processor().save_pretrained(folder)
    return folder


def over_bytes(folder):
    """Make a folder's tokenizer one over bytes, like the published ones. llguidance knows no other kind."""
    words = json.loads((folder / "tokenizer.json").read_text())
    spelled = {{" ": "Ġ", "\n": "Ċ"}.get(word, word): number for word, number in words["model"]["vocab"].items()}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    words |= {"model": {"type": "BPE", "vocab": spelled, "merges": []}, "pre_tokenizer": step, "decoder": step}
    (folder / "tokenizer.json").write_text(json.dumps(words))
    return folder


sd = samples.stable_diffusion


def sdxl():
    unet = samples.unet(
        addition_embed_type="text_time", addition_time_embed_dim=8, projection_class_embeddings_input_dim=6 * 8 + 24,
        use_linear_projection=True,
    )  # fmt: skip
    encoders = samples.text_encoder(width=16), samples.text_encoder(T.CLIPTextModelWithProjection, 32, seed=1)
    tokenizers = tokenizer(model_max_length=20), tokenizer(model_max_length=20)
    return D.StableDiffusionXLPipeline(
        samples.vae(), *encoders, *tokenizers, unet, samples.scheduler(), add_watermarker=False
    )


def sana():
    blocks = ("ResBlock", "EfficientViTBlock")
    vae = D.AutoencoderDC(
        latent_channels=4, attention_head_dim=2, encoder_block_types=blocks, decoder_block_types=blocks,
        encoder_block_out_channels=(8, 8), decoder_block_out_channels=(8, 8), encoder_qkv_multiscales=((), (5,)),
        decoder_qkv_multiscales=((), (5,)), encoder_layers_per_block=(1, 1), decoder_layers_per_block=(1, 1),
        downsample_block_type="conv", upsample_block_type="interpolate", scaling_factor=0.41407,
    )  # fmt: skip
    text = samples.randomized(T.Gemma2Model(T.Gemma2Config(**{**samples.TEXT, "num_hidden_layers": 1})))
    scheduler = D.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return D.SanaPipeline(tokenizer(), text, samples.randomized(vae), samples.sana(), scheduler)


def flux():
    vae = samples.vae()
    vae.register_to_config(shift_factor=0.1)
    return D.FluxPipeline(
        D.FlowMatchEulerDiscreteScheduler(), vae, samples.text_encoder(), tokenizer(model_max_length=20),
        t5(), tokenizer(model_max_length=20), samples.flux(),
    )  # fmt: skip


def sd3():
    vae = samples.vae()
    vae.register_to_config(shift_factor=0.1)
    first, second = (samples.text_encoder(T.CLIPTextModelWithProjection, width, seed=width) for width in (16, 32))
    words = tokenizer(model_max_length=20)
    scheduler = D.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return D.StableDiffusion3Pipeline(samples.sd3(), scheduler, vae, first, words, second, words, t5(width=56), words)


def video_vae(kind, **sizes):
    statistics = {"latents_mean": [0.1, -0.2, 0.0, 0.3], "latents_std": [1.5, 0.8, 1.0, 2.0]}
    vae = samples.randomized(kind(base_dim=4, z_dim=4, num_res_blocks=1, **sizes, **statistics))
    for name, weight in vae.named_parameters():
        if name.endswith("gamma"):
            weight.data.fill_(1)
    return vae


def qwen_image():
    vae = video_vae(D.AutoencoderKLQwenImage, dim_mult=[1, 2], temperal_downsample=[False])
    scheduler = D.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02)
    words = tokenizer(["<|im_start|>", "<|im_end|>"])
    words.backend_tokenizer.normalizer = normalizers.Replace(Regex("Describe the image.*background:"), "x" * 20)
    return D.QwenImagePipeline(scheduler, vae, samples.qwen_vl("qwen2_5_vl"), words, samples.qwen_image())


# Editing pipelines scale their sources to a megapixel. With five levels in the VAE, that is only 1,024 tokens.


def small_sources(set_attribute=setattr):
    """Have Kontext and Qwen-Image-Edit scale their sources to 128 by 128 pixels' worth, which is far quicker."""
    for name in ("flux.pipeline_flux_kontext", "flux.pipeline_flux_kontext_inpaint"):
        module = importlib.import_module(f"diffusers.pipelines.{name}")
        set_attribute(module, "PREFERRED_KONTEXT_RESOLUTIONS", [(96, 160), (128, 128), (160, 96), (192, 96)])
    for kind in ("QwenImageEditPipeline", "QwenImageEditInpaintPipeline", "QwenImageEditPlusPipeline"):
        if module := hasattr(D, kind) and inspect.getmodule(getattr(D, kind)):
            set_attribute(module, "calculate_dimensions", functools.partial(_at_128, module.calculate_dimensions))


def _at_128(calculate_dimensions, area, ratio):
    return calculate_dimensions(128 * 128, ratio)


def deep_vae(kind=D.AutoencoderKL, **settings):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 5, "up_block_types": ("UpDecoderBlock2D",) * 5}
    sizes = {"block_out_channels": (2, 2, 4, 4, 8), "layers_per_block": 1, "norm_num_groups": 1, "latent_channels": 4}
    vae = samples.randomized(kind(**blocks, **sizes, sample_size=1024, **settings))
    vae.quant_conv.weight.data[:4] *= 10  # the means, or a result would hardly depend on its source
    return vae


def kontext():
    parts = {"vae": deep_vae(shift_factor=0.1), "transformer": samples.flux(guidance_embeds=True)}
    return D.FluxKontextPipeline(**{**flux().components, **parts})


def flux_fill():
    parts = {name: part for name, part in flux().components.items() if part is not None}
    parts["transformer"] = samples.flux(in_channels=48, out_channels=16, guidance_embeds=True)
    return D.FluxFillPipeline(**parts)


def qwen_edit(kind="QwenImageEditPipeline", **transformer):
    words = tokenizer(["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"])
    saved = json.loads(words.backend_tokenizer.to_str().replace("<image>", "<|image_pad|>"))
    special = {name: getattr(words, name) for name in ("pad_token", "bos_token", "eos_token", "unk_token")}
    core = Tokenizer.from_str(json.dumps(saved))
    core.normalizer = normalizers.Replace(Regex("Describe the key features.*appropriate."), "x" * 49)
    tokenizer_class = T.Qwen2TokenizerFast if T.__version__.startswith("4.") else T.PreTrainedTokenizerFast
    words = tokenizer_class(tokenizer_object=core, model_input_names=words.model_input_names, **special)
    images = T.Qwen2VLImageProcessor(patch_size=2, min_pixels=16, max_pixels=24 * 24)
    processor = without_videos(T.Qwen2VLProcessor)(image_processor=images, tokenizer=words, video_processor=NoVideos())
    processor.video_processor = NoVideos(video_processor_type="Qwen2VLVideoProcessor", patch_size=2)
    parts = {
        "vae": video_vae(D.AutoencoderKLQwenImage, dim_mult=[1] * 5, temperal_downsample=[False] * 4),
        "transformer": samples.qwen_image(**transformer),
    }
    return getattr(D, kind)(**{**qwen_image().components, **parts, "tokenizer": words, "processor": processor})


def qwen_edit_plus():
    newest = {"zero_cond_t": True} if accepts(D.QwenImageTransformer2DModel.__init__, "zero_cond_t") else {}
    return qwen_edit("QwenImageEditPlusPipeline", **newest)


def flux2_vae():
    vae = deep_vae(D.AutoencoderKLFlux2)
    vae.bn.running_mean.copy_(torch.linspace(-0.3, 0.3, 16))
    vae.bn.running_var.copy_(torch.linspace(0.5, 2, 16))
    return vae


def chat_tokenizer():
    return tokenizer(chat_template="{% for message in messages %}USER: {{ message['content'] }}{% endfor %} A:")


def klein(is_distilled=False):
    text = samples.decoder("qwen3", num_hidden_layers=28)  # the pipeline reads layers 9, 18 and 27
    scheduler = D.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    transformer = samples.flux2(guidance_embeds=False)
    return D.Flux2KleinPipeline(scheduler, flux2_vae(), text, chat_tokenizer(), transformer, is_distilled)


def flux2():
    import vlms

    config = samples.mistral3().config
    config.text_config.num_hidden_layers = 31  # the pipeline reads layers 10, 20 and 30
    text = samples.randomized(T.Mistral3ForConditionalGeneration(config))
    scheduler = D.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return D.Flux2Pipeline(scheduler, flux2_vae(), text, vlms.mistral3_processor(), samples.flux2())


def z_image():
    vae = samples.vae()
    vae.register_to_config(shift_factor=0.1)
    text = samples.decoder("qwen3", num_hidden_layers=3).model
    return D.ZImagePipeline(
        D.FlowMatchEulerDiscreteScheduler(shift=3.0), vae, text, chat_tokenizer(), samples.z_image()
    )


def wan(kind=D.WanPipeline, **parts):
    """2.1. `parts` take the places of its own."""
    scheduler = D.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    vae = video_vae(D.AutoencoderKLWan, dim_mult=[1, 1, 1, 1])
    own = {"tokenizer": tokenizer(), "text_encoder": t5("umt5"), "vae": vae, "scheduler": scheduler}
    return kind(**{**own, "transformer": samples.wan(), **parts})


def wan_two_experts():
    return wan(transformer_2=samples.wan(seed=1), boundary_ratio=0.8)


def wan_5b():
    return wan(expand_timesteps=True)


def wan_from_image():
    encoder = samples.randomized(T.CLIPVisionModel(T.CLIPVisionConfig(**samples.VISION)))
    transformer = samples.wan(in_channels=12, image_dim=32, added_kv_proj_dim=48)
    parts = {"image_encoder": encoder, "image_processor": T.CLIPImageProcessor(**SQUARE), "transformer": transformer}
    return wan(D.WanImageToVideoPipeline, **parts)


def lora(folder, rank, seed):
    """A LoRA for `sd()`'s UNet and text encoder, with both matrices random."""
    import peft
    from diffusers.utils import convert_state_dict_to_diffusers

    pipe, layers = sd(), {}
    torch.manual_seed(seed)
    for part, names in (("unet", ["to_q", "to_k", "to_v"]), ("text_encoder", ["q_proj", "v_proj"])):
        model = getattr(pipe, part)
        model.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=names, init_lora_weights=False))
        layers[f"{part}_lora_layers"] = convert_state_dict_to_diffusers(peft.get_peft_model_state_dict(model))
    pipe.save_lora_weights(folder, **layers)
    return folder


def load_ip_adapter(pipe):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator) * shape[-1] ** -0.5

    layers = [module for name, module in pipe.unet.named_modules() if name.endswith("attn2")]
    weights = {f"{2 * n + 1}.to_{kind}_ip.weight": random(40, 48) for n in range(len(layers)) for kind in "kv"}
    projection = {"proj.weight": random(4 * 48, 10), "proj.bias": random(4 * 48)}
    projection |= {"norm.weight": 1 + random(48), "norm.bias": random(48)}
    pipe.unet._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": weights}])
    pipe.unet.eval()


def clip(folder):
    from tokenizers import processors

    samples.clip(eos_token_id=1, bos_token_id=None).save_pretrained(folder)
    words = tokenizer()
    words.backend_tokenizer.post_processor = processors.TemplateProcessing("$A <s>", special_tokens=[("<s>", 1)])
    images = T.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    T.CLIPProcessor(images, words).save_pretrained(folder)
    return folder
