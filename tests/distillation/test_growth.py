"""Reruns `answerme teach` after its images, questions, labels or options have changed."""

import csv
import json
import shutil
from hashlib import sha256
from pathlib import Path

import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from answerme_jax.cli.main import main
from tests.conftest import CHECKOUT
from tests.support.fake_model import read_json_lines, write_json_lines
from tests.support.runs import COLORS

pytestmark = pytest.mark.usefixtures("teacher", "training_calls")

COMMAND = ["teach", "photos", "--questions=q.txt", "--out=student"]
TABLE = Path("student/model-labelled.csv")
FORMAT_1 = CHECKOUT / "tests/compatibility/format_1"


def write_images(indices, color=None):
    for index in indices:
        pixel = [index] * 3
        pixel[COLORS.index(color) if color else index % 3] = 255
        Image.new("RGB", (4, 4), tuple(pixel)).save(f"photos/{index}.png")


def read_training_labels():
    rows = read_json_lines(Path("student/train.jsonl"))
    assert all(Path("student", row["image"]).is_file() for row in rows)
    return {(Path(row["image"]).name, row["question"]): row["answer"] for row in rows}


def read_training_names():
    return {name for name, _ in read_training_labels()}


def read_table(delimiter=","):
    return list(csv.DictReader(TABLE.read_text("utf-8-sig").splitlines(), delimiter=delimiter))


def write_table(rows):
    with TABLE.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)


def copy_format_1_student():
    shutil.copytree(FORMAT_1 / "student", "student", symlinks=True)
    shutil.copytree(FORMAT_1 / "images", "photos", dirs_exist_ok=True)


def test_teach_with_added_images_and_question_labels_only_new_rows(teacher):
    write_images(range(10))
    assert main(COMMAND) == 0
    training_names = read_training_names()
    corrected, deleted, *_ = sorted(training_names)
    rows = [row | {"notes, mine": "=1"} for row in read_table() if deleted not in row["image"]]
    write_table([row | {"answer": "-1"} if corrected in row["image"] else row for row in rows])
    edited_table = TABLE.read_bytes()

    for index in range(10, 15):
        teacher.calls.clear()
        write_images([index])
        assert main(COMMAND) == 0
        assert teacher.calls == [(f"{index}.png", "What color?")]
        if index == 10:
            assert Path("student/model-labelled.previous.csv").read_bytes() == edited_table
    assert len(read_training_names()) == 12  # Of the 14 images that have a label.
    teacher.calls.clear()
    Path("q.txt").write_text("Why?\nWhat color?\n")
    assert main(COMMAND) == 0

    assert sorted(teacher.calls) == sorted((f"{index}.png", "Why?") for index in range(15))
    assert read_training_names() & {f"{index}.png" for index in range(10)} == training_names
    assert read_training_labels()[corrected, "What color?"] == "-1"
    assert (deleted, "What color?") not in read_training_labels()
    assert [row["notes,_mine"] for row in read_table()] == ["'=1"] * 9 + [""] * 20
    predictions = read_json_lines(Path("student/teacher.jsonl"))
    expected_ids = {(row["question_id"], row["question"]) for row in predictions}
    assert {(row["question_id"], row["question"]) for row in read_table()} < expected_ids
    assert len(list(Path("student").glob("runs/*/checkpoint_*"))) == 2


def test_teach_after_removals_and_edits_trains_on_no_stale_label(teacher):
    write_images(range(10), "red")
    Path("q.txt").write_text("Why?\nWhat color?\n")
    assert main(COMMAND) == 0
    training_names = read_training_names()
    removed, edited, resaved, *_ = sorted(training_names)
    write_table([row | {"answer": "corrected"} for row in read_table()])

    Path("photos", removed).rename(removed)
    write_images([int(Path(edited).stem)], "blue")
    Image.open(f"photos/{resaved}").save(f"photos/{resaved}", compress_level=0)
    Path("q.txt").write_text("What color?\n")
    assert main(COMMAND) == 0
    expected = {(name, "What color?"): "corrected" for name in training_names - {removed}}
    assert read_training_labels() == expected | {(edited, "What color?"): "blue"}

    teacher.calls.clear()
    Path(removed).rename(f"photos/{removed}")
    assert main(COMMAND) == 0
    assert read_training_labels()[removed, "What color?"] == "corrected"
    assert not teacher.calls


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ("blip-vqa", None)),
        (["--dtype=float32"], ("blip-vqa", None)),
        (["--no-exact"], ("blip-vqa", None)),
        (["--captions=3"], ("base", 3)),
        (["--model=large", "--captions=0"], ("large", 0)),
    ],
)
def test_teach_without_options_keeps_stored_options(teacher, training_calls, flags, expected):
    write_images(range(5))
    teacher.interrupted_call = 2
    assert main([*COMMAND, *flags, "--size=tiny", "--steps=7", "--seed=3"]) == 130
    assert main(COMMAND) == main(COMMAND) == 0  # The last run needs no teacher.
    actual = [(args.model, args.captions, args.seed) for args in teacher.loaded_options]
    assert actual == [(*expected, 3)] * 2
    assert vars(training_calls[-1]).items() >= {"size": "tiny", "step_count": 7, "seed": 3}.items()


def test_teach_with_fewer_steps_starts_another_run():
    write_images(range(5))
    for step_count in 7, 3, 2:
        assert main([*COMMAND, f"--steps={step_count}"]) == 0
    names = sorted(path.name for path in Path("student").glob("runs/*/checkpoint_*"))
    assert names == ["checkpoint_2", "checkpoint_3"]


def test_teach_keeps_answers_of_updated_teacher_and_rejects_another(teacher, capsys):
    write_images(range(5))
    assert main(COMMAND) == 0
    teacher.settings = {"procedure_version": 2}
    assert main([*COMMAND, "--model=large"]) == 2
    assert "other weights" in capsys.readouterr().err
    teacher.calls.clear()
    for index in 5, 6:
        write_images([index])
        assert main(COMMAND) == 0
    assert teacher.loaded_options[-1].model == "blip-vqa"
    assert [name for name, _ in teacher.calls] == ["5.png", "6.png"]
    assert len(read_table()) == 7


def test_teach_in_format_1_directory_recovers_teacher_and_split(teacher, training_calls):
    copy_format_1_student()
    # `PnpConfig.to_json()` in version 0.1.0, for `--model large --captions 12` on a CPU.
    settings = (
        '{"caption_file": null, "captioner": "Salesforce/blip-image-captioning-large", '
        '"captions": 12, "captions_per_passage": 5, "decoding": null, "dtype": "float32", '
        '"gradcam_layers": null, "matcher": null, "patches": "mixed", "patches_per_caption": '
        'null, "published": false, "reader": "google/flan-t5-large", "seed": 0, "template": null}'
    )
    path = Path("student/teacher.jsonl")
    digest = sha256(settings.encode()).hexdigest()[:16]
    path.write_text(path.read_text().replace("c28dab960680a3e3", digest))
    rows = read_json_lines(Path("student/train.jsonl"))
    write_images(range(10, 15))
    assert main(COMMAND) == 0
    [options] = teacher.loaded_options
    assert (options.model, options.captions, options.dtype) == ("large", 12, "float32")
    assert len(teacher.calls) == 5
    assert vars(training_calls[0]).items() >= {"size": "tiny", "step_count": 8, "seed": 0}.items()
    old_names = {name for name in read_training_names() if int(Path(name).stem) < 10}
    assert old_names == {Path(row["image"]).name for row in rows}


def test_teach_in_format_1_directory_with_unknown_teacher_requests_it(teacher, capsys):
    copy_format_1_student()
    assert main(COMMAND) == 0
    write_images([10])
    assert main(COMMAND) == 2
    assert "pass its original --model" in capsys.readouterr().err
    assert not teacher.loaded_options


@pytest.mark.parametrize(
    ("suffix", "flags"),
    [("csv", []), ("jsonl", []), ("parquet", []), ("csv", ["--wide"]), ("xlsx", ["--wide"])],
)
def test_teach_with_predictions_as_labels_loads_no_teacher(teacher, monkeypatch, suffix, flags):
    name = f"predictions/labels.{suffix}"
    write_images(range(10))
    Path("photos/broken.png").write_text("not an image")
    monkeypatch.setattr("answerme_jax.cli.predict.load_model", teacher.load)
    assert main(["predict", "photos", "--questions=q.txt", f"--out={name}", *flags]) == 1
    teacher.loaded_options.clear()
    assert main([*COMMAND, f"--labels={name}"]) == main(COMMAND) == 0
    assert not teacher.loaded_options
    labels = read_training_labels()
    assert len(labels) == 8
    assert all(answer == COLORS[int(image[0]) % 3] for (image, _), answer in labels.items())
    assert json.loads(Path("student/agreement.json").read_text())["agreement"] == 100


def test_teach_with_question_file_as_labels_selects_listed_questions(capsys):
    write_images(range(5))
    rows = [
        {"image": f"photos/{index}.png", "question": question, "answers": ["a", "'=b", "'=b"]}
        for index in range(5)
        for question in ("what color", "Why?")
    ]
    write_json_lines(Path("labels.jsonl"), rows)
    assert main(["teach", "--labels=labels.jsonl", "--out=student"]) == 0
    assert list(read_training_labels().values()) == ["'=b"] * 8
    assert main(COMMAND) == 0
    assert "5 row(s) have a question that is not in --questions" in capsys.readouterr().err
    assert [question for _, question in read_training_labels()] == ["What color?"] * 4


def test_teach_with_embedded_images_writes_them_as_files():
    write_images(range(5))
    images = [{"bytes": path.read_bytes(), "path": None} for path in Path("photos").iterdir()]
    table = pa.table({"image": images, "question": ["Why?"] * 5, "answer": ["no"] * 5})
    parquet.write_table(table, "labels.parquet")
    shutil.rmtree("photos")
    assert main(["teach", "--labels=labels.parquet", "--out=student"]) == 0
    assert len(read_training_names()) == 4


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"answer": ""}, "contains no usable label; 1 row(s) have no answer"),
        ({"image": "missing.png"}, "labels.jsonl, row 1: "),
        ({"question": " "}, "row 1: the question is empty"),
        ({"second_image": "0.png"}, "row 1: teach takes one image per row"),
        ({}, "at least 5 distinct labeled images; got 1"),
    ],
)
def test_teach_with_invalid_labels_is_rejected(training_calls, capsys, fields, expected):
    write_images([0])
    row = {"image": "0.png", "question": "What color?", "answer": "red"}
    write_json_lines(Path("labels.jsonl"), [row | fields])
    assert main([*COMMAND, "--labels=labels.jsonl"]) == 2
    assert expected in capsys.readouterr().err
    assert not training_calls


@pytest.mark.parametrize("last_column", ["stamp", "confidence", "notes"])
def test_teach_with_csv_labels_unescapes_cells_once(last_column):
    write_images(range(5))
    rows = "".join(f"photos/{index}.png,Why?,''-' sign,1\n" for index in range(5))
    Path("labels.csv").write_text(f"image,question,answer,{last_column}\n{rows}")
    assert main(["teach", "--labels=labels.csv", "--out=student"]) == 0
    assert set(read_training_labels().values()) == {"'-' sign"}


def test_teach_with_predictions_as_labels_skips_failed_row_without_image(capsys):
    write_images(range(5))
    rows = [{"image": f"photos/{i}.png", "question": "Why?", "answer": "no"} for i in range(5)]
    failed_row = {"question": "Why?", "error": "the image is empty", "stamp": "v3:a:b"}
    write_json_lines(Path("labels.jsonl"), [failed_row, *rows])
    assert main(["teach", "--labels=labels.jsonl", "--out=student"]) == 0
    assert "1 row(s) have no answer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "has_transformer_run", "expected"),
    [("small", False, "product"), ("small", True, None), ("base", False, None)],
)
def test_teach_selects_product_fusion_only_for_new_small_run(
    training_calls, size, has_transformer_run, expected
):
    write_images(range(10))
    assert main([*COMMAND, f"--size={size}"]) == 0
    if has_transformer_run:
        [checkpoint] = Path("student").glob("runs/*/checkpoint_*")
        shutil.copytree(FORMAT_1 / "student/checkpoint_8", checkpoint, dirs_exist_ok=True)
        assert main(COMMAND) == 0
    assert training_calls[-1].bindings.get("ModelConfig.fusion") == expected
