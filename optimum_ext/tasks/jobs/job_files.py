"""A batch job's files: the rows to answer, and the answers so far."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import OptimumExtError
from ...io import files
from ...io.images import is_url

FORMAT_VERSION = 1
_RECORD_START = b'{"row": '
_LONGEST_LINE = 1 << 20
_SETTINGS = ("id", "prompt", "max_new_tokens")
_IMAGE_KEYS = ("image", "images", "image_path")


@dataclass
class Row:
    number: int  # its line in the input file, or its place among the images
    fields: dict[str, Any] = field(default_factory=dict)  # as the user wrote them
    images: list[str] = field(default_factory=list)
    fault: str | None = None
    key: str = ""  # follows from its content, so that it is known again when rows are added or moved


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def rows(input_file: str | None, sources: list[str]) -> Iterator[Row]:
    seen: Counter[str] = Counter()
    images = (Row(n, {"image": source}, [source]) for n, source in enumerate(sources, 1))
    for row in _lines(Path(input_file)) if input_file else images:
        if not row.fault:
            places = [name if is_url(name) else os.path.abspath(name) for name in row.images]
            row.key = digest(places, *map(row.fields.get, _SETTINGS))
        seen[row.key] += 1  # equal rows are still separate rows
        row.key += f"-{seen[row.key]}"
        yield row


def _lines(path: Path) -> Iterator[Row]:
    if path.is_fifo() or path.is_char_device():
        raise OptimumExtError(f"The input file {path} is a pipe, and a job reads it more than once. Save it first.")
    with files.open_text(path, "input file", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            too_long = len(line) == _LONGEST_LINE and not line.endswith("\n")
            while too_long and (rest := file.readline(_LONGEST_LINE)) and not rest.endswith("\n"):
                pass
            if text := line.strip().removeprefix("\ufeff"):
                row = Row(number)
                row.fault = (
                    f"The line is over {_LONGEST_LINE >> 20} MiB." if too_long else _parse(row, text, path.parent)
                )
                if row.fault:  # it has only its text to be known by
                    row.key = digest(text)
                yield row


def _parse(row: Row, text: str, folder: Path) -> str | None:
    """Fill `row` in, or say what is wrong with its line."""
    try:
        row.fields = {key.strip().lower(): value for key, value in json.loads(text.encode()).items()}
    except UnicodeError:
        return "The line is not UTF-8 text."
    except (ValueError, AttributeError, RecursionError):
        return "The line is not a JSON object."
    fields = row.fields
    if unknown := fields.keys() - {*_SETTINGS, *_IMAGE_KEYS}:
        return f"Unknown key {min(unknown)!r}. A row takes id, image, prompt and max_new_tokens."
    given = [fields[key] for key in _IMAGE_KEYS if fields.get(key) is not None]
    names = [name for entry in given for name in (entry if isinstance(entry, list) else [entry])]
    if not all(isinstance(name, str) for name in names) or not isinstance(fields.get("prompt"), str | None):
        return "image must be a path, a URL or a list of them, and prompt must be text."
    if not names and not fields.get("prompt"):
        return "The row has neither an image nor a prompt."
    if (limit := fields.pop("max_new_tokens", None)) is not None:
        if not re.fullmatch(r"[1-9][0-9]{0,8}(\.0)?", str(limit).strip()):
            return f"max_new_tokens must be a positive whole number, not {str(limit)[:20]!r}."
        fields["max_new_tokens"] = int(float(limit))
    row.images = [name if is_url(name) else str(folder / name) for name in names]
    return None


class Answers:
    """A JSON Lines file that ranks append whole records to. A kill can cut only the last, which is then dropped."""

    def __init__(self, path: Path, job: str) -> None:
        self.path, self.job = path, job
        files.make_folder(path.parent)
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)

    def claim(self) -> set[str]:
        """Keep other runs out, and return the keys of the rows that are done. One rank calls this."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise OptimumExtError(f"Another run is writing {self.path}. Wait for it, or stop it.") from error
        done, whole = set(), 0
        with open(self.path, "rb") as file:
            for number, line in enumerate(file, 1):
                record: Any = None
                with contextlib.suppress(ValueError):
                    record = json.loads(line)
                if record is None and not line.endswith(b"\n") and _RECORD_START.startswith(line[: len(_RECORD_START)]):
                    os.ftruncate(self.descriptor, whole)
                elif line.strip():
                    done.add(self._key_of(record, f"Line {number} of {self.path}"))
                    if not line.endswith(b"\n"):
                        os.write(self.descriptor, b"\n")
                whole += len(line)
        return done

    def _key_of(self, record: Any, where: str) -> str:
        if not isinstance(record, dict) or record.get("format_version") != FORMAT_VERSION or "key" not in record:
            raise OptimumExtError(f"{where} is not an answer that this version wrote. Choose another --output_file.")
        if record.get("job") != self.job:
            raise OptimumExtError(f"{where} is from another model, prompt or length. Choose another --output_file.")
        return record["key"]

    def add(self, row: Row, **outcome: Any) -> None:
        bookkeeping = {"key": row.key, "job": self.job, "format_version": FORMAT_VERSION}
        known = {key: value for key, value in row.fields.items() if key in (*_SETTINGS, *_IMAGE_KEYS)}
        line = json.dumps({"row": row.number, **known, **outcome, **bookkeeping}, ensure_ascii=False) + "\n"
        data = line.encode(errors="backslashreplace")  # which writes a lone surrogate as JSON would
        if os.write(self.descriptor, data) != len(data):
            raise OptimumExtError(f"The disk under {self.path} is full. Make room, and run the command again.")

    def close(self) -> None:
        os.close(self.descriptor)
