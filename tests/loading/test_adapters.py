"""An adapter is merged whole and answers as PEFT's unmerged model does, or it is refused."""

import json

import checkpoints
import peft
import pytest
import serving
import torch
import transformers
from editing import alike, skip_unless_installed, stock_image
from families import FAMILIES
from helpers import draw
from PIL import Image
from safetensors.torch import load_file, save_file

from optimum_ext import OptimumExtError
from optimum_ext.cli import main
from optimum_ext.io import hub
from optimum_ext.io.images import SAMPLE_IMAGE
from optimum_ext.loading import adapters, vlms
from optimum_ext.testing.samples import error

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")


def with_lora(model, folder, targets, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=8, target_modules=targets, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder)
    return adapted


def edit(file, change):
    weights = load_file(file)
    change(weights)
    save_file(weights, file)


@pytest.fixture
def tied_folder(tmp_path):
    model = FAMILIES["llava"].build()
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = True
    model.lm_head.weight = model.get_input_embeddings().weight
    model.save_pretrained(tmp_path / "tied")
    FAMILIES["llava"].processor().save_pretrained(tmp_path / "tied")
    return str(tmp_path / "tied")


@pytest.mark.oldest
@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens", "down_proj"]])
def test_a_lora_on_a_tied_layer_answers_as_the_unmerged_model(targets, tied_folder, tmp_path):
    """`load_adapted` is how the commands and the server load a model."""
    stock = transformers.AutoModelForImageTextToText.from_pretrained(tied_folder)
    assert stock.lm_head.weight is stock.get_input_embeddings().weight
    unmerged = with_lora(stock, tmp_path / "lora", targets)
    merged = vlms.load_adapted(tied_folder, str(tmp_path / "lora"), torch.float32, None)
    tokens = torch.arange(10, 30)[None]
    assert error(merged(input_ids=tokens).logits, unmerged(input_ids=tokens).logits) < 1e-5


def test_the_command_and_the_server_give_the_unmerged_models_answer(tied_folder, tmp_path):
    stock = transformers.AutoModelForImageTextToText.from_pretrained(tied_folder)
    unmerged, prompter = with_lora(stock, tmp_path / "lora", ["lm_head"]), vlms.load_prompter(tied_folder)
    inputs = prompter.encode(["What?"], [[Image.open(SAMPLE_IMAGE)]], 8)
    expected = unmerged.generate(**inputs, max_new_tokens=8, do_sample=False)[0]
    words = ["--model_name_or_path", tied_folder, "--lora_id", tmp_path / "lora", "--output_dir", tmp_path]
    assert main(["image-to-text", *map(str, words), "--prompt", "What?", "--max_new_tokens", "8"]) == 0
    (answer,) = json.loads((tmp_path / "results.json").read_text())["output"][0]
    assert answer["generated_text"] == prompter.decode(expected)
    with serving.served(tied_folder, "--lora_id", tmp_path / "lora") as server:
        parts = [{"type": "text", "text": "What?"}, serving.image_part(Image.open(SAMPLE_IMAGE))]
        assert server.answer([{"role": "user", "content": parts}], 8) == prompter.decode(expected[-8:])


def add_a_layer(weights):
    name = next(name for name in weights if ".0." in name)
    weights[name.replace(".0.", ".77.", 1)] = weights[name].clone()


@pytest.mark.parametrize(
    ("change", "cause"),
    [(add_a_layer, r"1 of its weights match no layer .*\.77\."), (dict.popitem, "it lacks 1 weight")],
)
def test_an_adapter_that_fits_in_part_is_refused(change, cause, tmp_path):
    with_lora(FAMILIES["llava"].build(), tmp_path, ["down_proj"])
    edit(tmp_path / "adapter_model.safetensors", change)
    with pytest.raises(OptimumExtError, match=cause):
        adapters.merge_peft(FAMILIES["llava"].build(), str(tmp_path))


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
def test_an_adapter_of_another_family_is_refused_though_its_layers_fit(task_type, llava_folder, tmp_path):
    with_lora(vlms.load_model(str(llava_folder)), tmp_path, ["down_proj"], task_type=task_type)
    with pytest.raises(OptimumExtError, match="another family.*LlavaNextFor.*LlavaFor"):
        adapters.merge_peft(FAMILIES["llava"].build(), str(tmp_path))


@pytest.mark.parametrize(
    ("family", "trained_on"),
    [("llava", "GaudiLlavaForConditionalGeneration"), ("llava", "MyModel"), ("smolvlm", "Idefics3Model")],
)
def test_another_class_of_the_same_family_is_accepted(family, trained_on, tmp_path):
    unmerged = with_lora(FAMILIES[family].build(), tmp_path, ["down_proj"])
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    config["auto_mapping"]["base_model_class"] = trained_on
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    merged, tokens = adapters.merge_peft(FAMILIES[family].build(), str(tmp_path)), torch.arange(10, 30)[None]
    assert error(merged(input_ids=tokens).logits, unmerged(input_ids=tokens).logits) < 1e-5


def add_a_component(weights):
    name = next(name for name in weights if name.startswith("text_encoder."))
    weights[name.replace("text_encoder", "text_encoder_2")] = weights[name].clone()


def add_a_unet_layer(weights):
    for name in [name for name in weights if "mid_block" in name and "attn1.to_q" in name]:
        weights[name.replace("transformer_blocks.0", "transformer_blocks.77")] = weights[name].clone()


@pytest.mark.parametrize(
    ("change", "cause"),
    [(add_a_component, "text_encoder_2"), (add_a_layer, r"\.77\."), (add_a_unet_layer, r"\.77\.")],
)
def test_a_pipelines_lora_that_fits_in_part_is_refused(change, cause, tmp_path):
    edit(checkpoints.lora(tmp_path, 2, 0) / "pytorch_lora_weights.safetensors", change)
    with pytest.raises(OptimumExtError, match=f"match no layer of StableDiffusionPipeline.*{cause}"):
        adapters.merge_into_pipeline(checkpoints.sd(), str(tmp_path))


def test_a_pipelines_lora_of_another_family_is_refused(tmp_path):
    with pytest.raises(OptimumExtError, match="no weights for|match no layer|Cannot load the LoRA"):
        adapters.merge_into_pipeline(checkpoints.sana(), str(checkpoints.lora(tmp_path, 2, 0)))


@pytest.mark.oldest
def test_a_lora_in_kohyas_format_is_merged(tmp_path):
    pipe, stock, weights = checkpoints.sd(), checkpoints.sd(), {}
    for prefix, model in (("lora_unet_", pipe.unet), ("lora_te_text_model_", pipe.text_encoder)):
        for path, layer in model.named_modules():
            if path.endswith(("to_q", "to_out.0", "ff.net.2", "out_proj", "fc1")):
                name = prefix + path.removeprefix("text_model.").replace(".", "_")
                weights[f"{name}.lora_down.weight"] = torch.randn(2, layer.in_features) / 9
                weights[f"{name}.lora_up.weight"] = torch.randn(layer.out_features, 2) / 9
                weights[f"{name}.alpha"] = torch.tensor(1.0)
    save_file(weights, file := str(tmp_path / "kohya.safetensors"))
    adapters.merge_into_pipeline(pipe, file)
    stock.load_lora_weights(file)
    assert error(draw(pipe), draw(stock)) < 1e-4


def test_a_unets_peft_adapter_is_checked_too(tmp_path):
    with_lora(checkpoints.sd().unet, tmp_path, ["to_q"])
    edit(tmp_path / "adapter_model.safetensors", add_a_layer)
    with pytest.raises(OptimumExtError, match="match no layer of UNet2DConditionModel"):
        adapters.merge_peft(checkpoints.sd().unet, str(tmp_path))


NEWER_FAMILIES = ["kontext", "flux_fill", "qwen_edit", "qwen_edit_plus", "flux2", "klein", "z_image"]


@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux", "sana", "wan", "qwen_image", *NEWER_FAMILIES])
def test_each_pipeline_family_merges_its_own_lora(family, tmp_path):
    skip_unless_installed(family)
    trained, pipe = getattr(checkpoints, family)(), getattr(checkpoints, family)()
    part = "unet" if hasattr(pipe, "unet") else "transformer"
    model = getattr(trained, part)
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_q", "to_out.0"], init_lora_weights=False))
    trained.save_lora_weights(tmp_path, **{f"{part}_lora_layers": peft.get_peft_model_state_dict(model)})
    adapters.merge_into_pipeline(pipe, str(tmp_path))
    path, layer = next((path, layer) for path, layer in model.named_modules() if path.endswith("to_out.0"))
    expected = layer.weight + layer.get_delta_weight("default")
    assert error(getattr(pipe, part).get_submodule(path).weight, expected) < 1e-6


@pytest.mark.oldest
@pytest.mark.parametrize("parts", [("transformer", "norms"), ("transformer", "text_encoder"), ("norms",)])
def test_all_of_a_flux_lora_outlasts_the_merge(parts, tmp_path):
    trained, stock, pipe = (checkpoints.flux() for _ in range(3))
    layers = {"transformer": {}}
    for part, names in {"transformer": ["to_q"], "text_encoder": ["q_proj", "v_proj"]}.items():
        if part in parts:
            model = getattr(trained, part)
            model.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=names, init_lora_weights=False))
            layers[part] = peft.get_peft_model_state_dict(model)
    if "norms" in parts:
        weights = trained.transformer.state_dict()
        layers["transformer"] |= {key: 3 * weight for key, weight in weights.items() if ".norm_k." in key}
    trained.save_lora_weights(tmp_path, **{f"{part}_lora_layers": found for part, found in layers.items()})
    stock.load_lora_weights(tmp_path)
    adapters.merge_into_pipeline(pipe, str(tmp_path))
    assert alike(*(stock_image(one, height=16, width=16) for one in (pipe, stock)))


def test_a_pipelines_lora_is_fetched_with_the_token_and_found_in_the_cache_offline(tmp_path, monkeypatch):
    repository, asked = checkpoints.lora(tmp_path, 2, 0), []

    def list_files(api, name):
        asked.append(api.token)
        if api.token is None:
            raise OSError("offline")
        return ["README.md", "checkpoint-5/pytorch_lora_weights.safetensors", "pytorch_lora_weights.safetensors"]

    monkeypatch.setattr(hub.HfApi, "list_repo_files", list_files)
    monkeypatch.setattr(hub, "hf_hub_download", lambda name, file, token: asked.append(token) or repository / file)
    monkeypatch.setattr(hub, "snapshot_download", lambda name, local_files_only: repository)
    pipes = [checkpoints.sd() for _ in range(4)]
    for pipe, (name, token) in zip(pipes, [("a/b", "key"), ("a/b", None), (str(repository), None)], strict=False):
        adapters.merge_into_pipeline(pipe, name, token=token)
    private, cached, local, plain = (torch.nn.utils.parameters_to_vector(pipe.unet.parameters()) for pipe in pipes)
    assert private.equal(local) and cached.equal(local) and not plain.equal(local) and asked == ["key", "key", None]
