"""Which images there are to train on, and their captions."""

import csv
import functools
import io
import json
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import OptimumExtError, require
from ..io import files, loading
from ..io.images import expand_folders, read_image
from .config import TrainingConfig

_TABLES = ("metadata.jsonl", "metadata.csv")
_FILE_COLUMN = "file_name"
_USUAL_CAPTION_COLUMNS = ("text", "caption", "prompt")


@dataclass
class Sample:
    name: str
    read: Callable[[], bytes]
    caption: str
    digest: str = ""  # of its bytes, once they have been checked


def _sample(path: Path, caption: str) -> Sample:
    return Sample(str(path), functools.partial(read_image, str(path)), caption)


def from_folder(folder: str, caption: str | None = None, column: str | None = None) -> list[Sample]:
    """A folder's images. Without one `caption` for all, each needs a row in a metadata file or a .txt beside it."""
    if not Path(folder).is_dir():
        raise OptimumExtError(f"There is no folder {folder}.")
    images = list(map(Path, expand_folders([folder])))
    if caption is not None:
        return [_sample(path, caption) for path in images]
    notes = [path for path in sorted(Path(folder).rglob("*")) if path.suffix.lower() in (".txt", ".csv", ".jsonl")]
    exact = {str(path.with_suffix("")): path for path in notes if path.suffix.lower() == ".txt"}
    beside = {_folded(name): path for name, path in exact.items()} | exact
    listed = _listed([path for path in notes if path.name.lower() in _TABLES], images, column or "text")
    samples = []
    for path in images:
        names = (str(path.with_suffix("")), str(path))
        note = next((beside[name] for name in (*names, *map(_folded, names)) if name in beside), None)
        text = listed.get(path) or (note and files.read_text(note, "caption file").strip())
        if not text:
            raise OptimumExtError(f"{path} has no caption. Add {path.stem}.txt, or a row in {' or '.join(_TABLES)}.")
        samples.append(_sample(path, text))
    return samples


def _listed(tables: list[Path], images: list[Path], column: str) -> dict[Path, str]:
    exact = {path.resolve(): path for path in images}
    any_case = {_folded(str(path)): original for path, original in exact.items()}
    captions: dict[Path, str] = {}
    for table in tables:
        for line, row in (_csv_rows if table.suffix.lower() == ".csv" else _json_rows)(table):
            where = f"Line {line} of {table}"
            row = {_plain(key): value for key, value in row.items()}
            choices = _USUAL_CAPTION_COLUMNS if column == "text" else [_plain(column)]
            key = next((choice for choice in choices if choice in row), None)
            if key is None or not isinstance(row.get(_plain(_FILE_COLUMN)), str):
                raise OptimumExtError(f"{where} needs {_FILE_COLUMN!r} and {column!r}. See --caption_column.")
            name = row[_plain(_FILE_COLUMN)].strip()
            path = (table.parent / name.replace("\\", "/").replace("\0", "")).resolve()
            image = exact.get(path) or any_case.get(_folded(str(path)))
            if image is None:
                raise OptimumExtError(f"{where} names {name!r}, which is not an image in that folder.")
            text = _text(row[key])
            if text and captions.setdefault(image, text) != text:
                raise OptimumExtError(f"{where} gives {name!r} a second, different caption.")
    return captions


def _folded(name: str) -> str:
    """Without letter case, and with accents in one form: macOS stores them apart from their letters."""
    return unicodedata.normalize("NFC", name).lower()


def _plain(key: str) -> str:
    return "".join(filter(str.isalnum, key)).lower()


def _text(value: Any) -> str:
    """Of several captions, the first. pandas writes a missing one as NaN."""
    value = next(iter(value), "") if isinstance(value, list) else value
    return "" if value is None or value != value else str(value).strip()


def _json_rows(table: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    with files.open_text(table, "caption table") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    yield number, {**json.loads(line)}
                except (ValueError, TypeError, RecursionError) as error:
                    raise OptimumExtError(f"Line {number} of {table} is not a JSON object: {error}.") from error


def _csv_rows(table: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The header is the first line that names the file column, and it shows the delimiter."""
    with files.open_text(table, "caption table") as file:
        for skipped, line in enumerate(file, 1):  # noqa: B007
            splits = {
                mark: next(csv.reader(io.StringIO(line), delimiter=mark, skipinitialspace=True), []) for mark in ",;\t|"
            }
            delimiter = next((m for m, cells in splits.items() if _plain(_FILE_COLUMN) in map(_plain, cells)), None)
            if delimiter:
                break
        else:
            raise OptimumExtError(f"{table} has no header with a {_FILE_COLUMN!r} column.")
        header, rows = splits[delimiter], csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in rows:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"it has more cells than the header; put a caption with {delimiter!r} in quotes")
                if any(cell.strip() for cell in cells) and cells != header:
                    yield skipped + rows.line_num, dict(zip(header, [*cells, *[""] * len(header)], strict=False))
        except csv.Error as error:
            raise OptimumExtError(f"Line {skipped + rows.line_num} of {table} cannot be read: {error}.") from error


def from_hub(config: TrainingConfig, caption: str | None) -> list[Sample]:
    """A data set's training split. Images stay in its memory-mapped files until they are needed."""
    datasets = require("datasets", "train")
    with loading.reading(f"the data set {config.dataset_name}"):
        rows = datasets.load_dataset(
            config.dataset_name, config.dataset_config_name, cache_dir=config.cache_dir, split="train"
        )
    for column in (config.image_column, *([] if caption else [config.caption_column])):
        if column not in rows.column_names:
            raise OptimumExtError(
                f"{config.dataset_name} has no column {column!r}, only {', '.join(rows.column_names)}."
            )
    images = rows.select_columns(config.image_column).cast_column(config.image_column, datasets.Image(decode=False))

    def read(number: int) -> bytes:
        image = images[number][config.image_column] or {"bytes": b"", "path": None}
        return image["bytes"] if image["bytes"] is not None else read_image(image["path"])

    texts = [caption] * len(rows) if caption else map(_text, rows[config.caption_column])
    samples = [
        Sample(f"row {number} of {config.dataset_name}", functools.partial(read, number), text)
        for number, text in enumerate(texts)
    ]
    if uncaptioned := [sample for sample in samples if not sample.caption]:
        raise OptimumExtError(f"There is no caption in {uncaptioned[0].name}.")
    return samples


def instances(config: TrainingConfig) -> list[Sample]:
    """The samples that the flags name, apart from the class images."""
    folder, caption = (
        config.train_data_dir or config.instance_data_dir,
        None if config.caption_column else config.instance_prompt,
    )
    if bool(folder) == bool(config.dataset_name):
        raise OptimumExtError("Give either --dataset_name or a folder (--train_data_dir, or --instance_data_dir).")
    generated: dict[str, str | Path | None] = {"--class_data_dir": config.class_data_dir}
    if config.validation_prompt:
        generated["--image_save_dir"] = config.image_save_dir or Path(config.output_dir, "validation")
    for flag, place in generated.items():
        if folder and place and Path(place).resolve().is_relative_to(Path(folder).resolve()):
            raise OptimumExtError(f"Images saved in {place} would be trained on. Put {flag} outside {folder}.")
    samples = from_folder(folder, caption, config.caption_column) if folder else from_hub(config, caption)
    if not samples:
        raise OptimumExtError(f"{config.dataset_name} has no rows.")
    return samples[: config.max_train_samples] * config.repeats
