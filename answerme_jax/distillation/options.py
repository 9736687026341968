"""The options of `answerme teach`, which an output directory stores as its later defaults."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from answerme_jax.core.errors import InputError
from answerme_jax.core.filesystem import read_json, write_atomically
from answerme_jax.loading import is_run_directory
from answerme_jax.scripts.finetuning import DEFAULT_SIZE, PRESETS_BY_SIZE

type TeacherOptions = dict[str, Any]  # Arguments of `answerme_jax.load`.

DEFAULT_TEACHER = "blip-vqa"
DEFAULT_EPOCH_COUNT = 8
MIN_DEFAULT_STEP_COUNT = 200
OPTIONS_FILE = "teach.json"
MISSING_INPUT_MESSAGE = "IMAGES and --questions are required, unless --labels is given"

_COMPONENT_OPTIONS = ("matcher", "captioner", "reader")
_GENERAL_OPTIONS = {"seed", "dtype", "exact"}  # These apply to every model, so they select none.


@dataclass(frozen=True)
class TeachOptions:
    """The source of the labels and the student's settings. The field names are stored.

    Attributes:
        teacher: None if no teacher has been used, or if format 1 did not identify it.
        labels: The absolute path of a label file that is used instead of the teacher.
        size: A key of `PRESETS_BY_SIZE`.
        steps: None derives the step count from the number of training rows.
    """

    teacher: TeacherOptions | None = None
    labels: str | None = None
    size: str = DEFAULT_SIZE
    steps: int | None = None
    seed: int = 0

    @classmethod
    def read(cls, directory: Path) -> TeachOptions | None:
        path = directory / OPTIONS_FILE
        try:
            return cls(**read_json(path)) if path.exists() else None
        except TypeError as error:
            raise InputError(f"{path}: invalid options ({error})") from None

    def write(self, directory: Path) -> None:
        write_atomically(directory / OPTIONS_FILE, json.dumps(asdict(self), indent=2) + "\n")

    def get_step_count(self, example_count: int) -> int:
        step_count = DEFAULT_EPOCH_COUNT * example_count // PRESETS_BY_SIZE[self.size].batch_size
        return self.steps or max(MIN_DEFAULT_STEP_COUNT, step_count)


@dataclass(frozen=True)
class RequestedOptions:
    """The options on the command line. One that the user omitted is None, or absent."""

    teacher: TeacherOptions
    labels: Path | None = None
    size: str | None = None
    steps: int | None = None

    @property
    def selects_teacher(self) -> bool:
        return bool(self.teacher.keys() - _GENERAL_OPTIONS)

    def apply_to(self, stored: TeachOptions, has_teacher_answers: bool) -> TeachOptions:
        """Returns `stored`, overridden by these options."""
        labels = None if self.selects_teacher else stored.labels
        if self.labels:
            labels = str(self.labels.resolve())
        return TeachOptions(
            teacher=stored.teacher if labels else self._select_teacher(stored, has_teacher_answers),
            labels=labels,
            size=self.size or stored.size,
            steps=self.steps or stored.steps,
            seed=self.teacher.get("seed", stored.seed),
        )

    def _select_teacher(self, stored: TeachOptions, has_answers: bool) -> TeacherOptions | None:
        if stored.teacher and self.teacher.get("model") in (None, stored.teacher["model"]):
            return stored.teacher | self.teacher
        if self.selects_teacher:  # Without `model`, the options are those of PNP-VQA.
            return {"model": "base"} | self.teacher
        return None if has_answers else {"model": DEFAULT_TEACHER} | self.teacher


def normalize_teacher_options(options: Mapping[str, Any]) -> TeacherOptions:
    """Returns the options that are not None, with local models as absolute paths."""
    normalized = {name: value for name, value in options.items() if value is not None}
    for name, value in normalized.items():
        is_model = name in _COMPONENT_OPTIONS or (name == "model" and is_run_directory(value))
        if is_model and (path := Path(value).expanduser()).exists():
            normalized[name] = str(path.resolve())
    return normalized
