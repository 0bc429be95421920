"""`save_graphs` and `load_graphs`: a list of shapes to warm up, and the compiled files as a cache for that."""

import shutil
from pathlib import Path

from ... import patches
from ...errors import OptimumExtError, cause_of, warn
from ...graphs.cache import Entry, Shape
from ...graphs.compiled import PackagedGraph
from ...io import files
from ...parallel import world
from ..base import Runtime, runtimes_of
from . import arguments, conditions, manifest, migration
from .manifest import Package, Part, RankEntry


def savable_runtimes(target: patches.Target) -> dict[str, Runtime]:
    """Return the runtimes that have graphs, and refuse a target whose graphs cannot leave their process."""
    runtimes = runtimes_of(target)
    runtimes = {name: runtime for name, runtime in runtimes.items() if runtime.bucketed} or runtimes
    if not runtimes:
        raise OptimumExtError("Graphs belong to an optimized model of a supported family. Call optimize first.")
    for runtime in runtimes.values():
        with runtime.exclusive():
            runtime.refresh()
        backend = runtime.backend
        if backend.graphs.saves == "packages" and not runtime.graphs.packaged:
            raise OptimumExtError(
                f"On {backend.name}, saved graphs need graphs='compile' and a model neither sharded nor FP8."
            )
        if backend.graphs.saves is None or not runtime.bucketed:
            raise OptimumExtError(f"There are no graphs to save or load on {backend.name} in this mode.")
    return runtimes


def save(target: patches.Target, folder: Path) -> None:
    runtimes = savable_runtimes(target)
    first = next(iter(runtimes.values()))
    manifest.check_writable(folder)
    entry = RankEntry(
        model=conditions.of_model(target, runtimes),
        built_with=conditions.of_build(runtimes),
        parts={name: _save_part(runtime, folder) for name, runtime in runtimes.items()},
        recipes=_save_recipes(first, folder),
    )
    if not entry["recipes"] and not any(part["graphs"] for part in entry["parts"].values()):
        raise OptimumExtError("There are no graphs to save. Run the model first.")
    if first.options.ranks == 1:
        manifest.write(folder, [entry])
        return
    entries = world.gather(entry)
    if world.rank() == 0:
        manifest.write(folder, entries)
    world.barrier()


def _save_part(runtime: Runtime, folder: Path) -> Part:
    with runtime.lock:
        shapes = runtime.graphs.live_shapes
        packages = {
            digest: Package(
                file=manifest.store(entry.graph.path, folder),
                shape=entry.shape,
                result=arguments.describe_result(entry.graph.result),
            )
            for digest, entry in runtime.graphs.packages.items()
        }
        to_warm_up = _distinct([*shapes, *runtime.graphs.parts.shapes])
        return Part(sizes=runtime.sizes(), graphs=len(shapes), shapes=to_warm_up, packages=packages)


def _distinct(shapes: list[Shape | None] | list[Shape]) -> list[Shape]:
    return list({repr(shape): shape for shape in shapes if shape is not None}.values())


def _save_recipes(runtime: Runtime, folder: Path) -> dict[str, str]:
    graphs = runtime.backend.graphs
    if graphs.saves != "recipes":
        return {}
    graphs.flush_recipes()
    if runtime.options.ranks > 1:
        world.barrier()  # ranks share the cache, and all must have finished writing to it
    cache = graphs.recipe_cache()
    paths = [path for path in sorted(cache.rglob("*")) if path.is_file()]
    return {str(path.relative_to(cache)): manifest.store(path, folder) for path in paths}


def load(target: patches.Target, folder: Path) -> bool:
    """Load a folder, and say whether its compiled files still fit. If not, the graphs are built from their shapes."""
    runtimes = savable_runtimes(target)
    first = next(iter(runtimes.values()))
    entry = _read(folder, first.options.ranks)
    build = conditions.of_build(runtimes)
    changes = [name for name in build if entry["built_with"].get(name) != build[name]]
    _check_model(entry, conditions.of_model(target, runtimes), changes, folder)
    _check_parts(entry, runtimes, folder)

    # Gaudi looks a recipe up by the graph that it was compiled from, so one that our code has outdated does no harm.
    uses_recipes = not {"device", "habana-torch-plugin version"} & set(changes)
    recipes = entry["recipes"] if uses_recipes else {}
    packages = {} if changes else {name: part["packages"] for name, part in entry["parts"].items()}
    for stored in [*recipes.values(), *(package["file"] for own in packages.values() for package in own.values())]:
        manifest.verify(folder, stored)
    if recipes:
        _restore_recipes(recipes, folder, first.backend.graphs.recipe_cache().resolve())

    failures: list[str] = []
    for name, part in entry["parts"].items():
        runtime = runtimes[name]
        with runtime.exclusive():
            runtime.adopt_sizes(part["sizes"])
            if packages.get(name):
                _restore_packages(runtime, packages[name], folder)
            else:
                failures += _warm_up(runtime, _distinct(part["shapes"]))
    if changes or failures:
        warn(_rebuilt_message(folder, entry, build, changes, failures))
    return not (changes or failures)


def _read(folder: Path, ranks: int) -> RankEntry:
    version, entries = manifest.read(folder)
    is_sharded_alike = len(entries) == ranks > 1
    entry = entries[world.rank() if is_sharded_alike else 0]
    return entry if version == manifest.FORMAT_VERSION else migration.upgrade(version, entry)


def _check_model(entry: RankEntry, model: dict[str, object], changes: list[str], folder: Path) -> None:
    has_other_configs = {"transformers version", "diffusers version"} & set(changes)
    for name, saved in entry["model"].items():
        current = model[name]
        if name == "architecture" and has_other_configs and isinstance(current, dict):
            saved, current = conditions.without_configs(saved), conditions.without_configs(current)
        if saved != current:
            raise OptimumExtError(
                f"The graphs in {folder} do not fit: {name} was {saved} and is {current}. Compile and save them again."
            )


def _check_parts(entry: RankEntry, runtimes: dict[str, Runtime], folder: Path) -> None:
    for name, part in entry["parts"].items():
        if name not in runtimes:
            raise OptimumExtError(f"{folder} holds graphs for {name}, which has none here. Compile and save again.")
        if part["graphs"] > runtimes[name].options.max_graphs:
            raise OptimumExtError(f"{folder} holds {part['graphs']} graphs for one model. Raise max_graphs to that.")


def _restore_recipes(recipes: dict[str, str], folder: Path, cache: Path) -> None:
    for name, stored in recipes.items():
        if not (cache / name).resolve().is_relative_to(cache):
            raise OptimumExtError(f"{folder / manifest.NAME} names a recipe outside the cache: {name}.")
        with files.replacing(cache / name) as scratch:
            shutil.copyfile(folder / stored, scratch)


def _restore_packages(runtime: Runtime, packages: dict[str, Package], folder: Path) -> None:
    present = runtime.graphs.packages
    for digest, package in packages.items():
        if digest not in present:
            graph = PackagedGraph()
            graph.result = arguments.read_result(package["result"])
            shutil.copyfile(folder / package["file"], graph.path)
            runtime.graphs.loaded[digest] = Entry(graph, package["shape"])


def _warm_up(runtime: Runtime, shapes: list[Shape]) -> list[str]:
    """Build each shape's graphs, and return the causes of any failures."""
    failures = []
    for shape in shapes:
        try:
            runtime.warm_up(shape)
        except Exception as error:  # such as a library that takes other arguments now
            if runtime.options.ranks > 1:  # the others may be waiting in a collective
                raise
            failures.append(cause_of(error))
    return failures


def _rebuilt_message(
    folder: Path, entry: RankEntry, build: dict[str, str], changes: list[str], failures: list[str]
) -> str:
    sentences = []
    if changes:
        name = changes[0]
        sentences.append(
            f"The compiled graphs in {folder} no longer fit ({name} was {entry['built_with'].get(name)} and is "
            f"{build[name]}), so they were rebuilt from their shapes."
        )
    if failures:
        sentences.append(f"{len(failures)} shape(s) in {folder} will be built at their first use: {failures[0]}")
    return " ".join([*sentences, "Call save_graphs to keep the new graphs."])
