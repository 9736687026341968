"""Moves and copies the format-1 teach directory."""

import shutil
from pathlib import Path

import pytest

import answerme_jax
from answerme_jax.cli.main import main
from answerme_jax.model.student_directory import resolve_student

pytestmark = pytest.mark.usefixtures("format_1")

CHECKPOINT = "runs/tiny-67467e17/checkpoint_8"


@pytest.mark.parametrize("image_directory", ["images", "archive/renamed"])
@pytest.mark.slow
def test_moved_teach_directory_resumes_without_retraining(image_directory, capsys):
    output_directory = Path("archive/2026/student")
    labels = Path("student/model-labelled.csv").read_bytes()
    shutil.copytree("student", output_directory)
    shutil.rmtree("student")
    Path("images").rename(image_directory)
    command = ["teach", image_directory, "--questions=question_list.txt"]
    assert main([*command, f"--out={output_directory}"]) == 0
    assert "resuming from step 8" in capsys.readouterr().err
    assert (output_directory / "model-labelled.csv").read_bytes() == labels
    assert len(list(output_directory.glob("runs/tiny-*"))) == 1
    student = answerme_jax.load(output_directory, dtype="float32")
    assert student.questions == ("What color?",)
    assert student.calibration is None  # Its prediction files keep their confidences.
    unrestricted = answerme_jax.AnswerMe(student.metadata, student.variables)
    answer = unrestricted.ask(f"{image_directory}/0.png", "Which color?", ["red", "green", "blue"])
    assert answer.log_likelihoods["blue"] == pytest.approx(-10.436333, abs=1e-3)


@pytest.mark.parametrize("link_state", ["missing", "dangling", "text", "shadowed"])
def test_resolve_student_with_unusable_link_finds_the_student(format_1, link_state):
    directory = format_1.resolve() / "student"
    link = directory / "checkpoint_8"
    if link_state == "shadowed":
        (directory / "checkpoint_60").mkdir()
    else:
        link.unlink()
    if link_state == "dangling":
        link.symlink_to("elsewhere")
    if link_state == "text":
        link.write_text(CHECKPOINT)
    assert resolve_student(directory) == directory / CHECKPOINT
