"""`run_pipeline.py --output_file`."""

import json
import os
import shutil
import signal

import pytest
from PIL import Image
from targets import ROOT, python, spawn
from test_image_to_text import stock_text

from optimum_ext.cli import main
from optimum_ext.io.images import SAMPLE_IMAGE
from optimum_ext.tasks.jobs import job_files

SCRIPT = ROOT / "examples" / "image-to-text" / "run_pipeline.py"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(7):
        Image.open(SAMPLE_IMAGE).resize((20 + 4 * number, 30)).rotate(50 * number).save(
            tmp_path / "photos" / f"{number}.png"
        )
    return tmp_path / "photos"


@pytest.fixture
def flags(llava_folder, tmp_path):
    words = ["--model_name_or_path", llava_folder, "--max_new_tokens", 6, "--output_file", tmp_path / "answers.jsonl"]
    return lambda *more: [*map(str, [*words, "--batch_size", 2, *more])]


def written(tmp_path):
    return sorted(map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines()), key=lambda row: row["row"])


def stock_answer(*arguments, **options):
    return stock_text(*arguments, **options).partition("ASSISTANT:")[2].strip()


def test_bad_rows_get_error_records_and_the_rest_go_on(flags, folder, llava_folder, tmp_path):
    good = {"id": "=é", "image": "photos/0.png", "prompt": "it's?"}
    lines = [good, "", "not json", {"image": "photos/absent.png"}, {"Image": ["photos/1.png"], "max_new_tokens": "3"}]
    lines += [
        {"imgae": "x"},
        {"image": "photos/1.png", "prompt": "x" * 3000},
        {"prompt": "hi", "max_new_tokens": 0},
        good,
    ]
    text = "\r\n".join(line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "in.jsonl").write_bytes(text.encode("utf-8-sig") + b'\r\n{"prompt": "\xe9"}')
    assert main(["image-to-text", *flags("--input_file", tmp_path / "in.jsonl")]) == 0
    rows = {row["row"]: row for row in written(tmp_path)}
    assert rows[1]["answer"] == rows[9]["answer"] == stock_answer(llava_folder, Image.open(folder / "0.png"), "it's?")
    assert rows[1]["id"] == "=é" and rows[5]["answer"] == stock_answer(
        llava_folder, Image.open(folder / "1.png"), new_tokens=3
    )
    causes = {3: "not a JSON", 4: "absent.png", 6: "'imgae'", 7: "context", 8: "positive", 10: "UTF-8"}
    assert len(rows) == 9 and all(cause in rows[number]["error"] for number, cause in causes.items())


def test_a_kill_and_a_restart_lose_and_double_nothing(flags, folder, llava_folder, tmp_path, capsys):
    killing = (
        "import os, sys; from optimum_ext.cli import main; write, calls = os.write, []\n"
        "def torn(file, data):\n"
        "    calls.append(1)\n"
        "    return write(file, data) if len(calls) < 4 else (write(file, data[:30]), os.kill(os.getpid(), 9))\n"
        "import optimum_ext.tasks.jobs.job; os.write = torn; main(['image-to-text', *sys.argv[1:]])"
    )
    assert python("-c", killing, *flags("--image_path", folder), check=False).returncode == -signal.SIGKILL
    Image.open(folder / "3.png").save(folder / "0-added.png")
    for flag, expected in (
        ("--input_file", "5 answered, 0 failed, 3 done before"),
        ("--image_path", "Nothing is left"),
    ):
        assert main(["image-to-text", *flags(flag, folder)]) == 0 and expected in capsys.readouterr().out
    found = [(row["image"], row["answer"]) for row in written(tmp_path)]
    assert sorted(found) == [
        (str(path), stock_answer(llava_folder, Image.open(path))) for path in sorted(folder.iterdir())
    ]
    assert main(["image-to-text", *flags("--image_path", folder, "--prompt", "other")]) == 1
    assert "another model, prompt or length" in capsys.readouterr().err


def test_a_file_that_is_not_ours_or_is_in_use_is_left_alone(flags, folder, tmp_path, capsys):
    (tmp_path / "answers.jsonl").write_text("my notes")
    assert main(["image-to-text", *flags("--image_path", folder)]) == 1 and "not an answer" in capsys.readouterr().err
    assert (tmp_path / "answers.jsonl").read_text() == "my notes"
    (tmp_path / "answers.jsonl").unlink()
    other = job_files.Answers(tmp_path / "answers.jsonl", "other")
    other.claim()
    assert main(["image-to-text", *flags("--image_path", folder)]) == 1 and "Another run" in capsys.readouterr().err
    other.close()


@pytest.mark.parametrize(
    "launcher", [(), pytest.param(("--use_deepspeed",), marks=pytest.mark.slow)], ids=["rows", "model"]
)
def test_two_ranks_share(launcher, flags, folder, llava_folder, tmp_path):
    printed = spawn(2, SCRIPT, *flags("--image_path", folder), launcher=launcher).stdout
    assert printed.count("7 answered") == 1 and ("ranks:" in printed) == bool(launcher)
    assert [row["answer"] for row in written(tmp_path)] == [
        stock_answer(llava_folder, Image.open(p)) for p in sorted(folder.iterdir())
    ]


def test_rows_are_known_by_what_they_mean(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def key(file, line):
        (tmp_path / file).write_text(line)
        return next(job_files.rows(file, [])).key

    same = [key("photos/in", '{"image":"0.png"}'), key("in", '{ "Images": ["photos/0.png"] }')]
    same += [next(job_files.rows(None, [source])).key for source in ("photos/0.png", str(folder / "0.png"))]
    assert len(set(same)) == 1 and key("in", '{"image":"0.png"}') != same[0]


def test_what_would_end_in_no_answers_is_an_error(flags, folder, llava_folder, tmp_path, capsys):
    def fails(cause, *words):
        assert main(["image-to-text", *flags(*words)]) == 1 and cause in "".join(capsys.readouterr())

    os.mkfifo(tmp_path / "pipe")
    fails("is a pipe", "--input_file", tmp_path / "pipe")
    fails("no image or folder", "--image_path", tmp_path / "typo")
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "hi", "max_new_tokens": 10**400}))
    fails("0 answered, 1 failed", "--input_file", tmp_path / "in.jsonl")
    namesake = shutil.copytree(llava_folder, tmp_path / llava_folder.name)
    fails("another model", "--image_path", folder, "--model_name_or_path", namesake)
