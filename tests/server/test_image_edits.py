"""`/v1/images/edits`, through OpenAI's client, against stock pipelines."""

import base64
import io

import diffusers as D
import openai
import pytest
from editing import alike, photograph, plain_mask, skip_unless_installed, stock_image, stock_pipeline, strokes
from PIL import Image
from serving import planted, served
from targets import ROOT

WIDE, TALL = photograph(), photograph(64, 96)
HOLE = strokes(WIDE.size, (0, 0, 0, 0), rest="red")
SMALL_SOURCES = f"sys.path.insert(0, {str(ROOT / 'tests')!r})\nimport checkpoints\ncheckpoints.small_sources()"


def upload(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def edited(server, image, extras=None, **fields):
    files = list(map(upload, image)) if isinstance(image, list) else upload(image)
    fields = {"model": "m", "prompt": "a hat", "extra_body": {"seed": 42, **(extras or {})}, **fields}
    return [decoded(entry) for entry in server.client.images.edit(image=files, **fields).data]


def decoded(entry):
    return Image.open(io.BytesIO(base64.b64decode(entry.b64_json)))


@pytest.fixture
def serve(pipeline_folder, tmp_path, monkeypatch):
    import checkpoints

    checkpoints.small_sources(monkeypatch.setattr)

    def serve(family, *flags, **options):
        skip_unless_installed(family)
        script = planted(tmp_path, SMALL_SOURCES)
        return served(pipeline_folder(family), "--num_inference_steps", 2, *flags, script=script, **options)

    return serve


def test_kontext_edits_and_inpaints(serve):
    with serve("kontext") as server:
        with pytest.raises(openai.BadRequestError, match="image 5x3 is too small"):
            edited(server, photograph(5, 3))
        _, second = edited(server, WIDE, {"guidance_scale": 2.5}, n=2, stream=False, quality="auto", user="me")
        (inpainted,) = edited(server, WIDE, mask=upload(HOLE), input_fidelity="low")
        with pytest.raises(openai.BadRequestError, match="strength is not supported by this model"):
            edited(server, WIDE, {"strength": 0.5})
    size = {"width": 192, "height": 96, "max_area": 192 * 96}
    assert alike(second, stock_image(stock_pipeline("kontext"), 43, image=WIDE, guidance_scale=2.5, **size))
    stock = stock_pipeline("kontext", "FluxKontextInpaintPipeline")
    assert alike(inpainted, stock_image(stock, image=WIDE, mask_image=plain_mask(WIDE.size)))


@pytest.mark.oldest
def test_qwen_edits_and_does_not_draw(serve):
    with serve("qwen_edit") as server:
        (image,) = edited(server, WIDE, {"true_cfg_scale": 3, "negative_prompt": "7"})
        mask = {"mask": upload(HOLE)} if hasattr(D, "QwenImageEditInpaintPipeline") else {}
        assert edited(server, WIDE, prompt="<|image_pad|>", size="64x32", **mask)[0].size == (64, 32)
        with pytest.raises(openai.BadRequestError, match="serves only /v1/images/edits"):
            server.client.images.generate(prompt="a")
    assert alike(image, stock_image(stock_pipeline("qwen_edit"), image=WIDE, true_cfg_scale=3, negative_prompt="7"))


def test_klein_edits_several_images_and_draws(serve):
    with serve("klein") as server:
        (image,) = edited(server, [WIDE, TALL])
        (drawn,) = server.client.images.generate(prompt="a hat", size="64x32", extra_body={"seed": 42}).data
        with pytest.raises(openai.BadRequestError, match="too small"):
            edited(server, photograph(20, 20))
    stock = stock_pipeline("klein")
    assert alike(image, stock_image(stock, image=[WIDE, TALL]))
    assert alike(decoded(drawn), stock_image(stock, width=64, height=32))


@pytest.mark.on("cpu", "gaudi-lazy")
def test_the_nearest_offered_size_is_taken_and_is_warm(serve):
    with serve("sd", "--image_sizes", "16x16", "32x16") as server:
        built = server.metrics()["graphs_built_total"]
        (redrawn,) = edited(server, WIDE, {"strength": 0.5})
        (inpainted,) = edited(server, WIDE, mask=upload(HOLE))
        assert server.metrics()["graphs_built_total"] == built
    small = WIDE.resize((32, 16), Image.Resampling.LANCZOS)
    assert alike(
        redrawn, stock_image(stock_pipeline("sd", "StableDiffusionImg2ImgPipeline"), image=small, strength=0.5)
    )
    stock = stock_pipeline("sd", "StableDiffusionInpaintPipeline")
    assert alike(inpainted, stock_image(stock, image=WIDE, mask_image=plain_mask(WIDE.size), width=32, height=16))


@pytest.mark.slow
@pytest.mark.on("gaudi-lazy", "gaudi-eager")
@pytest.mark.parametrize("family", ["kontext", "qwen_edit", "klein"])
def test_on_a_card_photographs_of_like_shapes_share_their_graphs(family, serve):
    with serve(family) as server:
        (first,) = edited(server, WIDE)
        built = server.metrics()["graphs_built_total"]
        (second,) = edited(server, photograph(401, 203))
        assert server.metrics()["graphs_built_total"] == built
    assert first.size == second.size and first.width == 2 * first.height


@pytest.mark.slow
def test_two_ranks_inpaint(pipeline_folder):
    with served(pipeline_folder("sd"), "--num_inference_steps", 2, ranks=2) as server:
        (image,) = edited(server, WIDE, mask=upload(HOLE), size="32x16")
    stock = stock_pipeline("sd", "StableDiffusionInpaintPipeline")
    assert alike(image, stock_image(stock, image=WIDE, mask_image=plain_mask(WIDE.size), width=32, height=16))


def test_bad_requests_are_named_and_the_limits_hold(serve):
    path, small = "/v1/images/edits", photograph(24, 16)
    with serve("sd", "--max_pixels", 20_000, "--max_body_bytes", 100_000, key="secret") as server:
        for image, fields, cause in [
            ([small, small], {}, "2 images are past the limit of 1"),
            (small, {"mask": upload(HOLE)}, "size of the first image, 24x16"),
            (small, {"mask": upload(small)}, "no transparent pixels"),
            (small, {"mask": b"text"}, "not an image"),
            (WIDE, {"mask": upload(HOLE)}, "20,000 pixels in all"),
            (photograph(90, 10), {}, "more than 8 times"),
            (small, {"n": 11}, "n must be at most 10"),
            (small, {"size": "20x20"}, "multiple of 16"),
            (small, {"input_fidelity": "high"}, "input_fidelity is not supported"),
            (small, {"extras": {"strength": 0.1}}, "leaves none of 2 step"),
            (small, {"extras": {"seed": "soon"}}, "seed must be a whole number"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                edited(server, image, **fields)
        file = {"image": upload(small)}
        cut_short = {"Content-Type": "multipart/form-data; boundary=x", **server.headers}
        for options, status, cause in [
            ({"json": {"prompt": "a"}}, 400, "must be multipart/form-data"),
            ({"files": file}, 400, "prompt is required"),
            ({"files": file, "data": {"prompt": ["a", "b"]}}, 400, "prompt is given twice"),
            ({"files": {"image": (None, "cat.png")}, "data": {"prompt": "a"}}, 400, "must be a file"),
            ({"files": file, "data": {"prompt": "a", "model": "other"}}, 404, "no model other"),
            ({"data": b"--x\r\n", "headers": cut_short}, 400, "ends before"),
            ({"data": b"no form", "headers": cut_short}, 400, "not valid multipart"),
            ({"files": {"image": bytes(100_000)}}, 413, "past the limit"),
            ({"files": file, "headers": {}}, 401, "API key"),
        ]:
            reply = server.post(path, **options)
            assert reply.status_code == status and cause in reply.json()["error"]["message"]
        assert edited(server, photograph(3, 2), prompt="12")[0].size == (8, 8)
        assert edited(server, photograph(43, 20))[0].size == (40, 16)
        assert list(server.get("/openapi.json").json()["paths"][path]["post"]["requestBody"]["content"]) == [
            "multipart/form-data"
        ]
        metrics = server.metrics()
        assert (metrics["requests_total200"], metrics["input_bytes"], metrics["decoding_pixels"]) == (2, 0, 0)
