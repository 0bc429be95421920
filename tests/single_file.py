"""A small pipeline as one file, under the names of the original Stable Diffusion code."""

import re

import safetensors.torch

_RESNET = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
_RESNET |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
_UNET = {  # for `samples.unet`: two levels of one layer, with attention in the lower
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "down_blocks.0.resnets.0": "input_blocks.1.0",
    "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    "down_blocks.1.resnets.0": "input_blocks.3.0",
    "down_blocks.1.attentions.0": "input_blocks.3.1",
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
    "up_blocks.0.resnets.0": "output_blocks.0.0",
    "up_blocks.0.attentions.0": "output_blocks.0.1",
    "up_blocks.0.resnets.1": "output_blocks.1.0",
    "up_blocks.0.attentions.1": "output_blocks.1.1",
    "up_blocks.0.upsamplers.0": "output_blocks.1.2",
    "up_blocks.1.resnets.0": "output_blocks.2.0",
    "up_blocks.1.resnets.1": "output_blocks.3.0",
}
_VAE = {
    r"down_blocks\.(\d)\.resnets": r"down.\1.block",
    r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
    r"up_blocks\.(\d)\.resnets": lambda found: f"up.{1 - int(found[1])}.block",
    r"up_blocks\.0\.upsamplers\.0": "up.1.upsample",
    r"mid_block\.resnets\.(\d)": lambda found: f"mid.block_{int(found[1]) + 1}",
    r"mid_block\.attentions\.0": "mid.attn_1",
    "group_norm": "norm",
    r"to_out\.0": "proj_out",
    "to_([qkv])": r"\1",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
}


def _unet_name(name):
    start = next(start for start in _UNET if name.startswith(f"{start}."))
    part, dot, rest = name.removeprefix(f"{start}.").partition(".")
    return f"model.diffusion_model.{_UNET[start]}.{_RESNET[part] if 'resnets' in start else part}{dot}{rest}"


def _vae_name(name):
    for pattern, replacement in _VAE.items():
        name = re.sub(pattern, replacement, name)
    return f"first_stage_model.{name}"


def save(pipe, folder):
    """Returns the file, and a folder of configs. SDXL's text encoders stay there: diffusers knows them by size."""
    weights = {_unet_name(name): weight for name, weight in pipe.unet.state_dict().items()}
    weights |= {_vae_name(name): weight for name, weight in pipe.vae.state_dict().items()}
    is_xl = hasattr(pipe, "text_encoder_2")
    for name, weight in {} if is_xl else pipe.text_encoder.state_dict().items():
        weights[f"cond_stage_model.transformer.text_model.{name.removeprefix('text_model.')}"] = weight
    pipe.save_pretrained(folder / "configs")
    for path in (folder / "configs").glob("*/diffusion*.safetensors" if is_xl else "*/*.safetensors"):
        path.unlink()
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder / "model.safetensors", folder / "configs"
