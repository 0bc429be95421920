"""Every pipeline class that shares a denoiser with one of ours runs wherever stock does, supported or not."""

import copy
import inspect
import warnings

import checkpoints
import diffusers as D
import pytest
import torch
from helpers import assert_draws_as_stock, draw, optimized
from PIL import Image
from targets import GRAPHS

import optimum_ext
from optimum_ext import models, patches
from optimum_ext.diffusion.supported import family_of
from optimum_ext.io.images import SAMPLE_IMAGE
from optimum_ext.patches import record
from optimum_ext.testing import samples
from optimum_ext.testing.samples import error

pytestmark = pytest.mark.on("cpu", *GRAPHS)
IMAGE = Image.open(SAMPLE_IMAGE).resize((32, 32))
DENOISERS = {name for family in models.FAMILIES for name in family.denoisers if name.endswith("Model")}


def sharing_classes():
    """The installed pipelines whose constructor names one of our denoisers."""
    for name in sorted(set(dir(D))):
        if name.endswith("Pipeline"):
            kind = getattr(D, name)
            if issubclass(kind, D.DiffusionPipeline) and any(one in str(inspect.signature(kind)) for one in DENOISERS):
                yield kind


def with_parts(kind, parts):
    """An instance that holds these parts, whatever its constructor would ask of them."""
    pipe = object.__new__(type(kind.__name__, (kind,), {"components": parts, "__module__": kind.__module__}))
    vars(pipe).update(parts)
    return pipe


def optimize_and_list_warnings(pipe, device, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimum_ext.optimize(pipe, device=device, **options)
    return [str(one.message) for one in caught if "fast path" in str(one.message)]


@pytest.mark.on("gaudi-lazy")
def test_each_unsupported_class_is_only_moved(device):
    unsupported = [kind for kind in sharing_classes() if not models.pipeline_family(kind.__name__)]
    assert {"SanaSprintPipeline", "FluxControlPipeline", "WanVideoToVideoPipeline"} < {
        kind.__name__ for kind in unsupported
    }
    denoiser = samples.sana(num_layers=1)
    for kind in unsupported:
        pipe = with_parts(kind, {"transformer": copy.deepcopy(denoiser), "scheduler": samples.scheduler()})
        (warning,) = optimize_and_list_warnings(pipe, device)
        assert f"{kind.__name__} will not take the fast path: it is not a supported pipeline" in warning
        assert (pipe.transformer.device.type, pipe.transformer.dtype) == (device, torch.float32)
        assert not any(map(record.replaced, [pipe, pipe.scheduler, *pipe.transformer.modules()]))
        assert "not a supported pipeline" in optimum_ext.report(pipe).obstacle


def sana_sprint():
    parts = {"transformer": samples.sana(guidance_embeds=True), "scheduler": D.SCMScheduler()}
    return D.SanaSprintPipeline(**{**checkpoints.sana().components, **parts}), {"num_inference_steps": 2}


def instruct_pix2pix():
    parts = {**checkpoints.sd().components, "unet": samples.unet(in_channels=8)}
    return D.StableDiffusionInstructPix2PixPipeline(**parts, requires_safety_checker=False), {"image": IMAGE}


def with_a_loop_of_its_own(family="sd"):
    stock = getattr(checkpoints, family)()

    class Own(type(stock)):
        def __call__(self, **options):
            return super().__call__(**options)

    Own.__name__ += type(stock).__name__  # by which `draw` chooses a size
    stock.__class__ = Own
    return stock, {}


def moved(pipe, device):
    pipe = copy.deepcopy(pipe)
    for model in patches.components(pipe).values():
        model.to(device)
    return pipe


@pytest.mark.parametrize("build", [sana_sprint, instruct_pix2pix, with_a_loop_of_its_own])
def test_an_unsupported_pipeline_draws_exactly_as_stock_on_that_device(build, device):
    stock, options = build()
    pipe = copy.deepcopy(stock)
    assert len(optimize_and_list_warnings(pipe, device)) == 1
    assert draw(pipe, **options).equal(draw(moved(stock, device), **options))


def flux_control():
    parts = {name: part for name, part in checkpoints.flux().components.items() if part is not None}
    parts["transformer"] = samples.flux(in_channels=32, out_channels=16)
    return D.FluxControlPipeline(**parts), {"control_image": IMAGE}


@pytest.mark.on("gaudi-lazy")
@pytest.mark.parametrize("family", ["flux", "qwen_image", "wan"])
def test_an_unsupported_pipeline_runs_on_a_card_that_lacks_stocks_number_types(family, device):
    stock, options = flux_control() if family == "flux" else with_a_loop_of_its_own(family)
    pipe = copy.deepcopy(stock)
    assert len(optimize_and_list_warnings(pipe, device)) == 1
    assert error(draw(pipe, **options), draw(stock, **options)) < 1e-4


@pytest.mark.on(*GRAPHS)
def test_the_warnings_advice_works(device):
    stock, options = instruct_pix2pix()
    pipe = copy.deepcopy(stock)
    (warning,) = optimize_and_list_warnings(pipe, device)
    assert "optimize that with dtype=pipe.dtype" in warning
    optimum_ext.optimize(pipe.unet, device=device, dtype=pipe.dtype)
    assert_draws_as_stock(pipe, stock, **options)


@pytest.mark.on(*GRAPHS)
def test_one_that_shares_an_optimized_pipelines_parts_gets_timesteps_on_the_device(device):
    stock, options = sana_sprint()
    sana = optimized(D.SanaPipeline(**stock.components), device)
    sprint = D.SanaSprintPipeline(**sana.components)
    assert error(draw(sprint, **options), draw(stock, **options)) < 1e-4
    assert sprint.scheduler.timesteps.device.type == device and optimum_ext.report(sprint).replays


def test_a_subclass_that_overrides_nothing_is_supported(device):
    class Named(D.StableDiffusionPipeline):
        def title(self):
            return "mine"

    pipe = Named(**checkpoints.sd().components, requires_safety_checker=False)
    assert not optimize_and_list_warnings(pipe, device, dtype=torch.float32)
    assert error(draw(pipe), draw(checkpoints.sd())) < 1e-4 and optimum_ext.report(pipe).fast_calls


@pytest.mark.on("cpu")
def test_a_dtype_and_fp8_are_still_applied_when_asked_for():
    pipe, _ = instruct_pix2pix()
    optimize_and_list_warnings(pipe, "cpu", dtype=torch.bfloat16)
    assert pipe.unet.dtype == torch.bfloat16
    with pytest.warns(UserWarning, match="only its networks are optimized"):
        optimum_ext.optimize(pipe, device="cpu", quant_config="maxabs_measure")
    assert optimum_ext.report(pipe).fp8 == "measuring"


@pytest.mark.on("cpu")
def test_a_quantized_part_that_refuses_to_move_stays_where_it_is():
    def refuse(*_):
        raise ValueError("`.to` is not supported for `8-bit` bitsandbytes models")

    pipe, _ = instruct_pix2pix()
    vars(pipe.text_encoder).update(quantization_method="bitsandbytes", to=refuse)
    assert len(optimize_and_list_warnings(pipe, "cpu")) == 1


def with_controlnet(family, class_name):
    base = getattr(checkpoints, family)()
    if family == "sd3":
        control = D.SD3ControlNetModel.from_transformer(base.transformer, 1, 0, load_weights_from_transformer=False)
    elif family == "sana":
        control = D.SanaControlNetModel.from_config(base.transformer.config)
    else:
        kind = D.FluxControlNetModel if family == "flux" else D.QwenImageControlNetModel
        inpaints = {"extra_condition_channels": 4} if class_name == "QwenImageControlNetInpaintPipeline" else {}
        control = kind.from_config(base.transformer.config, **inpaints)
    parts = {name: part for name, part in base.components.items() if part is not None}
    return getattr(D, class_name)(**parts, controlnet=samples.randomized(control))


SMALL = IMAGE.resize((16, 16))
CONTROLLED = {
    "StableDiffusion3ControlNetPipeline": ("sd3", {}),
    "SanaControlNetPipeline": ("sana", {}),
    "FluxControlNetImg2ImgPipeline": ("flux", {"image": SMALL}),
    "FluxControlNetInpaintPipeline": ("flux", {"image": SMALL, "mask_image": SMALL}),
    "QwenImageControlNetPipeline": ("qwen_image", {}),
    "QwenImageControlNetInpaintPipeline": ("qwen_image", {"control_mask": SMALL}),
}


@pytest.mark.on("gaudi-lazy")
@pytest.mark.parametrize("class_name", [name for name in CONTROLLED if name in dir(D)])
def test_supported_classes_with_a_controlnet_that_is_not(class_name, device):
    family, options = CONTROLLED[class_name]
    stock = with_controlnet(family, class_name)
    assert_draws_as_stock(optimized(stock, device), stock, control_image=SMALL, **options)


@pytest.mark.on("gaudi-lazy")
@pytest.mark.parametrize("task", ["Image2Image", "Inpainting"])
@pytest.mark.parametrize("family", ["sd3", "flux", "qwen_image"])
def test_supported_classes_that_start_from_an_image(family, task, device):
    base = getattr(checkpoints, family)()
    if family == "sd3":  # which inpaints only with 16 channels
        base.vae = samples.randomized(base.vae.from_config(base.vae.config, latent_channels=16, shift_factor=0.1))
        base.transformer = samples.randomized(
            base.transformer.from_config(base.transformer.config, in_channels=16, out_channels=16)
        )
    stock = getattr(D, family_of(base).classes[task])(**base.components)
    options = {"mask_image": SMALL} if task == "Inpainting" else {}
    assert_draws_as_stock(optimized(stock, device), stock, image=SMALL, strength=0.8, **options)
