import csv
import json
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from PIL import Image

import answerme_jax
from answerme_jax.cli.main import main
from tests.support.fake_model import read_json_lines
from tests.support.runs import write_color_dataset

COMMAND = ["teach", "photos", "--questions=q.txt", "--out=student", "--size=tiny", "--steps=60"]


def ask_student(directory):
    return answerme_jax.load(directory).ask("photos/train.jsonl-1.png", "WHAT COLOUR").answer


@pytest.mark.slow
def test_teach_after_interruption_copy_and_correction_gives_newest_student(teacher, capsys):
    write_color_dataset(Path("photos"))
    for index in range(30):
        Image.open(f"photos/train.jsonl-{index}.png").save(f"photos/copy-{index}.bmp")
    teacher.interrupted_call = 9
    assert main(COMMAND) == 130
    assert main(COMMAND) == 0
    assert len(teacher.calls) == 60 + 1  # The interrupted question is repeated.
    report = json.loads(Path("student/agreement.json").read_text())
    assert (report["count"], report["pictures"], report["agreement"]) == (6, 6, 100)
    assert report["most_common"] <= 50
    assert "100.0 (" in capsys.readouterr().out
    training_images = [row["image"] for row in read_json_lines(Path("student/train.jsonl"))]
    assert len(training_images) == 48
    assert len({Image.open(Path("student", name)).tobytes() for name in training_images}) == 24
    assert ask_student("student") == "green"
    assert [path.name for path in Path("student").glob("runs/*/checkpoint_*")] == ["checkpoint_60"]
    assert main(["ask", "photos/copy-0.bmp", "How many?", "--model=student"]) == 2
    assert "was not taught 'How many?'" in capsys.readouterr().err

    shutil.copytree("student", "backups/copy")  # As `cp -rL` does, this copies the link's target.
    labels = Path("backups/copy/model-labelled.csv")
    rows = list(csv.reader(labels.read_text("utf-8-sig").replace("green", "lime").splitlines()))
    with labels.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    corrected_labels = labels.read_bytes()
    assert main([*COMMAND, "--out=backups/copy"]) == 0
    assert ask_student("backups/copy") == "lime"
    assert labels.read_bytes() == corrected_labels
    assert len(list(Path("backups/copy").glob("runs/*/checkpoint_*"))) == 2

    Path("backups/copy").rename("moved")
    capsys.readouterr()
    assert main([*COMMAND, "--out=moved"]) == 0
    assert "resuming from step 60" in capsys.readouterr().err
    assert ask_student("moved") == "lime"


@pytest.mark.slow
@pytest.mark.weights
def test_teach_small_student_learns_and_calibrates_on_held_out_labels(teacher):
    write_color_dataset(Path("photos"), count=60)
    command = [*COMMAND, "--size=small", "--steps=80"]

    def teach_and_ask():
        assert main(command) == 0
        student = answerme_jax.load("student")
        assert student.metadata.config.fusion == "product"
        return student.ask("photos/train.jsonl-1.png", "What color?"), student.settings

    answer, settings = teach_and_ask()
    assert (answer.answer, answer.confidence) == ("green", pytest.approx(1, abs=0.2))

    # The same checkpoint now disagrees with every held-out label.
    training_names = {
        Path(row["image"]).name for row in read_json_lines(Path("student/train.jsonl"))
    }
    table = Path("student/model-labelled.csv")
    header, *rows = csv.reader(table.read_text("utf-8-sig").splitlines())
    for row in rows:
        if Path(row[header.index("image")]).name not in training_names:
            row[header.index("answer")] = "violet"
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    answer, new_settings = teach_and_ask()
    assert (answer.answer, answer.confidence) == ("green", pytest.approx(0, abs=0.3))
    assert new_settings["run"] == settings["run"]
    assert new_settings != settings


def test_teach_with_four_distinct_images_is_rejected_before_labeling(teacher, capsys):
    write_color_dataset(Path("photos"), count=4)
    shutil.copytree("photos", "copies")
    Path("copies").rename("photos/copies")
    assert main(COMMAND) == 2
    assert "at least 5 distinct readable images; got 4" in capsys.readouterr().err
    assert not teacher.calls


def test_teach_into_directory_with_other_files_is_rejected(teacher, capsys):
    write_color_dataset(Path("photos"), count=5)
    assert main([*COMMAND, "--out=photos"]) == 2
    assert "contains unrelated files" in capsys.readouterr().err


def test_teach_into_locked_directory_is_rejected(teacher, capsys):
    write_color_dataset(Path("photos"), count=5)
    with FileLock("student/.lock"):
        assert main(COMMAND) == 2
    assert "another process is teaching" in capsys.readouterr().err
