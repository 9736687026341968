"""Runs `answerme teach` with a fake teacher and, unless a test asks for one, no real student."""

from pathlib import Path
from types import SimpleNamespace

import gin
import numpy as np
import pytest

from answerme_jax import Answer
from answerme_jax.cli import teach
from answerme_jax.core.images import read_image
from answerme_jax.distillation import pipeline, student_runs
from tests.support.fake_model import FakeModel
from tests.support.runs import COLORS


class ColorTeacher(FakeModel):
    """Answers with the dominant color, and records the arguments with which it is loaded."""

    def __init__(self):
        super().__init__()
        self.loaded_options = []
        self.interrupted_call = None

    def load(self, args, replicate):
        self.loaded_options.append(args)
        return self

    def ask(self, image, question, choices=None):
        self.calls.append((Path(image).name, question))
        if len(self.calls) == self.interrupted_call:
            raise KeyboardInterrupt
        channel_means = np.mean(read_image(image), axis=(0, 1))
        return Answer(question, COLORS[channel_means.argmax()], 0.5)


@pytest.fixture
def teacher(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = ColorTeacher()
    monkeypatch.setattr(teach, "load_model", model.load)
    Path("photos").mkdir()
    Path("q.txt").write_text("What color?\n")
    yield model
    gin.clear_config()


@pytest.fixture
def training_calls(monkeypatch):
    """Replaces training by a function that creates an empty checkpoint and records its call."""
    calls = []

    def train_on_files(files, run_directory, size, step_count, seed, bindings):
        calls.append(
            SimpleNamespace(size=size, step_count=step_count, seed=seed, bindings=bindings)
        )
        checkpoint = run_directory / f"checkpoint_{step_count}"
        checkpoint.mkdir(parents=True, exist_ok=True)
        if not (run_directory / "run.json").exists():
            (run_directory / "run.json").write_text(f'{{"seed": {seed}}}')
        return checkpoint

    monkeypatch.setattr(student_runs, "train_on_files", train_on_files)
    monkeypatch.setattr(pipeline, "AnswerMe", SimpleNamespace(load=lambda _: ColorTeacher()))
    return calls
