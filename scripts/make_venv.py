"""Build a virtual environment for this checkout: make_venv.py FOLDER EXTRAS [CONSTRAINTS_FILE].

On a Gaudi machine it shares the running Python's packages and pins Intel's builds, so pip cannot replace them.
"""

import importlib.metadata
import importlib.util
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INTEL_BUILDS = ("torch", "torchvision", "deepspeed", "neural-compressor-pt")


def intel_pins() -> list[str]:
    if importlib.util.find_spec("habana_frameworks") is None:
        return []
    installed = [name for name in INTEL_BUILDS if any(importlib.metadata.distributions(name=name))]
    if "torch" not in installed:
        sys.exit("Gaudi's software is here but its torch is not. Install Intel's torch first: PyPI's cannot drive it.")
    return [f"{name}=={importlib.metadata.version(name)}" for name in installed]


def main(folder: Path, extras: str, *constraints: str) -> None:
    pins = intel_pins()
    venv.create(folder, with_pip=True, symlinks=True)
    torch_pin = ROOT / "constraints" / "torch.txt"
    if pins:
        # A .pth file reaches Intel's packages even when they are in a virtual environment themselves.
        packages = next(folder.glob("lib/python*/site-packages"))
        (packages / "gaudi.pth").write_text("\n".join([site.getusersitepackages(), *site.getsitepackages()]))
        torch_pin = folder / "gaudi-constraints.txt"
        torch_pin.write_text("\n".join(pins))
    pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "-q", "-c", str(torch_pin)]
    pip += [part for path in constraints for part in ("-c", path)]
    subprocess.run([*pip, "torch"], check=True)
    project = f"{ROOT}[{extras}]" if extras else str(ROOT)
    subprocess.run([*pip, "-e", project], check=True, env={**os.environ, "DS_BUILD_OPS": "0"})


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
