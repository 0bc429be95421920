"""What a Gaudi would be asked to do, counted on the simulated card. `make counts` prints the table."""

import random

from helpers import draw, optimized

import optimum_ext
from optimum_ext.doctor import samples
from optimum_ext.graphs.trees import moved


def requests(stock, count, seed):
    """LLaVA-NeXT requests with different image shapes and prompts of 70 to 116 tokens."""
    chance = random.Random(seed)
    for number in range(count):
        size, length = (chance.randint(14, 48), chance.randint(14, 48)), chance.randint(70, 116)
        image_tokens = samples.vlm_inputs(stock, [(2, [size])])["input_ids"].shape[1] - 2
        yield samples.vlm_inputs(stock, [(max(length - image_tokens, 4), [size])], seed + number)


def answering(ours):
    stock = samples.vlm("llava_next")
    work = {"12 LLaVA-NeXT requests": list(requests(stock, 12, 0)), "48 more": list(requests(stock, 48, 100))}
    model = optimized(stock, "hpu") if ours else stock.to("hpu")

    def answer(all_inputs):
        for inputs in all_inputs:
            model.generate(**(inputs if ours else moved(inputs, "hpu")), max_new_tokens=24, min_new_tokens=24).cpu()

    return {name: lambda own=own: answer(own) for name, own in work.items()}


def drawing(ours):
    pipe = samples.stable_diffusion()
    if ours:
        optimum_ext.optimize(pipe, device="hpu")
    for part in (pipe.unet, pipe.vae, pipe.text_encoder):
        part.to("hpu")
    return {"An image in 20 DDIM steps": lambda: draw(pipe, num_inference_steps=20)}


def counted(work):
    import simcard

    rows = {}
    for name, run in work.items():
        with simcard.counting(fresh=not rows) as rows[name]:
            run()
    return rows


if __name__ == "__main__":
    import habana_frameworks.torch  # noqa: F401

    print("| Work | New graphs | Host reads | Data-dependent ops |\n|---|---|---|---|")
    for workload in (answering, drawing):
        stock, ours = (counted(workload(side)) for side in (False, True))
        for name in stock:
            cells = [f"{ours[name][kind]} ({stock[name][kind]})" for kind in ("graphs", "reads", "dynamic")]
            print(f"| {name} | {' | '.join(cells)} |")
