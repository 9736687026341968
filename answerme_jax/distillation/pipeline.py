"""The workflow of `answerme teach`: label the images, split, train a student and evaluate it."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from answerme_jax.core.errors import InputError, require_extra
from answerme_jax.core.filesystem import validate_not_input, write_atomically
from answerme_jax.core.progress import log_message
from answerme_jax.core.questions.image_directory import DirectoryQuestions
from answerme_jax.core.questions.readers import read_question_list
from answerme_jax.distillation import format_1, teacher
from answerme_jax.distillation.agreement import evaluate_student
from answerme_jax.distillation.counts import unify_counts
from answerme_jax.distillation.history import HISTORY_FILE, History
from answerme_jax.distillation.label_table import TABLE_FILE, update_table
from answerme_jax.distillation.options import (
    MISSING_INPUT_MESSAGE,
    OPTIONS_FILE,
    RequestedOptions,
    TeachOptions,
)
from answerme_jax.distillation.pseudo_labels import EMBEDDED_IMAGE_DIRECTORY, read_label_file
from answerme_jax.distillation.splits import split_labels, validate_image_count
from answerme_jax.distillation.student_runs import train_student
from answerme_jax.model.answerer import AnswerMe
from answerme_jax.model.checkpoint import write_calibration
from answerme_jax.model.student_directory import AGREEMENT_FILE, TRAINING_FILE, publish_student


class DistillationResult(NamedTuple):
    """The contents of `agreement.json`, and how many questions the teacher failed to answer."""

    report: dict[str, Any]
    failed_count: int


def distill_student(
    load_teacher: teacher.TeacherLoader,
    image_directory: Path | None,
    question_list: Path | None,
    output_directory: Path,
    requested: RequestedOptions,
) -> DistillationResult:
    """Trains a student on a teacher's answers or on a label file, reusing any earlier work.

    Args:
        load_teacher: It is called after the input has been validated, and only if needed.
        image_directory: It may be None with a label file, as may `question_list`.
    """
    _validate_output_directory(output_directory, requested.labels)
    require_extra("train")
    stored = _read_stored_options(output_directory, requested)
    has_teacher_answers = any(
        map(teacher.read_first_fingerprint, teacher.list_prediction_files(output_directory))
    )
    options = requested.apply_to(stored, has_teacher_answers)
    if options.labels:
        labels_path = requested.labels or Path(options.labels)
        listed_questions = tuple(read_question_list(question_list)) if question_list else ()
        questions = DirectoryQuestions(image_directory or labels_path.parent, (), listed_questions)
    elif image_directory and question_list:
        labels_path = output_directory / TABLE_FILE
        questions = DirectoryQuestions.read(image_directory, question_list)
        validate_image_count(questions.directory, questions.image_names)
    else:
        raise InputError(MISSING_INPUT_MESSAGE)

    with _lock_directory(output_directory):
        history = _read_history(output_directory, questions)
        failed_count = 0
        if options.labels:
            labels = read_label_file(
                labels_path, image_directory, questions.questions, output_directory
            )
        else:
            is_same_teacher = options.teacher == stored.teacher
            failed_count = teacher.label_images(
                load_teacher, questions, output_directory, options, is_same_teacher
            )
            answers = teacher.read_answers(output_directory, questions)
            labels = update_table(labels_path, questions, answers, history)
            history.write(output_directory)
        split = split_labels(labels_path, unify_counts(labels), questions.directory, history)
        options.write(output_directory)
        history.write(output_directory)

        log_message(f"training on {len(split.training):,} labels from {labels_path}")
        checkpoint = train_student(output_directory, split.training, options)
        student = AnswerMe.load(checkpoint)
        student.calibration = None  # The held-out labels may have changed since the last fit.
        report, scaling = evaluate_student(student, split)
        write_calibration(checkpoint, scaling)
        publish_student(output_directory, checkpoint)
        write_atomically(output_directory / AGREEMENT_FILE, json.dumps(report) + "\n")
    return DistillationResult(report, failed_count)


def _validate_output_directory(directory: Path, labels_path: Path | None) -> None:
    """Raises `InputError` unless `directory` is new, empty or the output of an earlier call."""
    names = {path.name for path in directory.iterdir()} if directory.exists() else set()
    is_earlier_output = OPTIONS_FILE in names or teacher.TEACHER_FILE in names
    prefixes = (teacher.TEACHER_FILE, EMBEDDED_IMAGE_DIRECTORY, ".")
    unrelated_names = [name for name in names if not name.startswith(prefixes)]
    if unrelated_names and not is_earlier_output:
        raise InputError(
            f"--out {directory} contains unrelated files, such as {min(unrelated_names)}; use a "
            "new or empty directory"
        )
    validate_not_input(directory / TRAINING_FILE, labels_path)


def _read_stored_options(directory: Path, requested: RequestedOptions) -> TeachOptions:
    stored = TeachOptions.read(directory) or format_1.recover_options(directory)
    if stored.teacher:
        return stored
    recovered_teacher = format_1.recover_teacher(directory, requested.teacher, stored.seed)
    return replace(stored, teacher=recovered_teacher)


def _read_history(directory: Path, questions: DirectoryQuestions) -> History:
    """Returns the stored history. For format 1 it first stores one, before any file changes."""
    if (directory / HISTORY_FILE).exists() or not (directory / TABLE_FILE).exists():
        return History.read(directory)
    history = format_1.recover_history(directory, questions)
    history.write(directory)
    return history


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Excludes a second process, which would delete this one's checkpoints."""
    from filelock import FileLock, Timeout

    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / ".lock", blocking=False))
        except Timeout:
            raise InputError(f"another process is teaching in {directory}") from None
        yield
