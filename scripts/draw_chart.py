"""Draw the README's chart from a run of `optimum-ext bench --json`: draw_chart.py BENCH_JSON CHART_SVG."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

LABELS = {
    "answer": "SmolVLM",
    "decode": "SmolVLM, text",
    "decode-qwen": "Qwen2.5-VL, reduced depth, text",
    "decode-compiled": "SmolVLM, compiled",
    "experts": "Qwen3-MoE, reduced depth",
    "siglip": "SigLIP",
    "llava-7b": "LLaVA-NeXT 7B",
    "mixed-7b": "Mistral 7B, batched",
    "sdxl": "SDXL",
    "follow-up": "SmolVLM, second question",
    "many": "SmolVLM, batched",
    "clip": "CLIP ViT-L",
    "sd15": "SD 1.5",
    "flux": "Flux, reduced depth",
    "sd35": "SD3.5, reduced depth",
    "kontext": "Flux Kontext, reduced depth",
    "klein": "Flux 2 klein, reduced depth",
    "z-image": "Z-Image, reduced depth",
    "qwen-vl": "Qwen2.5-VL, reduced depth",
    "qwen35": "Qwen3.5, reduced depth",
    "serve-stock": "SmolVLM, served",
}


def main(source: str, destination: str) -> None:
    run = json.loads(Path(source).read_text())
    rows = [row for row in run["rows"] if row.get("baseline") == "stock"]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.8 + 0.26 * len(rows)), layout="constrained")
    names = [f"{LABELS.get(row['workload'], row['workload'])}: {row['row']}" for row in rows]
    bars = axes.barh(names, [row["speedup"] - 1 for row in rows], left=1, color="#2a6fb0")
    axes.bar_label(bars, [f"{row['speedup']:.3g}×" for row in rows], padding=3)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.use_sticky_edges = False
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Speed beside stock, on {run['device']}")
    figure.savefig(destination, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
