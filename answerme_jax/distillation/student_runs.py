"""Trains a student in the run directory for its training rows."""

import json
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from answerme_jax.core.filesystem import read_json, write_atomically
from answerme_jax.core.hashing import hash_bytes
from answerme_jax.core.questions.types import Question
from answerme_jax.distillation.options import TeachOptions
from answerme_jax.distillation.pseudo_labels import format_training_rows
from answerme_jax.model.checkpoint_names import get_checkpoint_step, list_checkpoints
from answerme_jax.model.student_directory import (
    RUN_DIGEST_LENGTH,
    RUNS_DIRECTORY,
    TRAINING_FILE,
    prune_checkpoints,
    write_run_questions,
)
from answerme_jax.scripts.finetuning import read_model_config, train_on_files

_SETTINGS_FILE = "run.json"
# Freezing a pretrained ResNet reduces overfitting on a few hundred labels, and the step time.
_PRETRAINED_BINDINGS = {"OptimizerConfig.frozen": ["resnet"], "OptimizerConfig.learning_rate": 3e-4}
_PRODUCT_FUSION_BINDINGS = {
    "ModelConfig.fusion": "product",
    "OptimizerConfig.frozen": ["resnet", "t5"],
    "OptimizerConfig.learning_rate": 2e-3,
    "DROPOUT_RATE": 0.0,
    "TrainData.cache_image_features": True,
}


def train_student(directory: Path, rows: Sequence[Question], options: TeachOptions) -> Path:
    """Trains on `rows`, or resumes an earlier run on them, and returns the last checkpoint."""
    step_count = options.get_step_count(len(rows))
    run_directory = _find_run_directory(directory, rows, options)
    training_path = directory / TRAINING_FILE
    write_atomically(training_path, format_training_rows(rows, directory))
    _update_data_digest(run_directory, training_path)
    prune_checkpoints(directory, run_directory)

    bindings = {"SaveConfig.keep": 1, **_select_bindings(options.size, run_directory)}
    checkpoint = train_on_files(
        [training_path], run_directory, options.size, step_count, options.seed, bindings
    )
    write_run_questions(run_directory, list(dict.fromkeys(row.question for row in rows)))
    return run_directory / checkpoint.name


def _select_bindings(size: str, run_directory: Path) -> dict[str, Any]:
    """A new `small` student has the product fusion. A stored run keeps its architecture."""
    if size == "tiny":
        return {}
    config = read_model_config(str(run_directory))
    has_product_fusion = config.has_product_fusion if config else size == "small"
    return _PRODUCT_FUSION_BINDINGS if has_product_fusion else _PRETRAINED_BINDINGS


def _find_run_directory(directory: Path, rows: Sequence[Question], options: TeachOptions) -> Path:
    """Returns a path named by the digest of `rows`, which moving the images does not change.

    The name gets a number if that run has other images or another seed, or has too many steps.
    """
    from answerme_tasks.file_examples import FileExamples

    images_digest = FileExamples(list(rows)).hash_images()

    def can_resume(run_directory: Path) -> bool:
        if not (checkpoints := list_checkpoints(run_directory)):
            return True
        settings = read_json(run_directory / _SETTINGS_FILE)
        return (
            settings.get("images") in (None, images_digest)  # Format 1 has no digest.
            and settings.get("seed") == options.seed
            and get_checkpoint_step(checkpoints[0]) <= options.get_step_count(len(rows))
        )

    digest = hash_bytes(format_training_rows(rows).encode())[:RUN_DIGEST_LENGTH]
    path = directory / RUNS_DIRECTORY / f"{options.size}-{digest}"
    existing_paths = sorted(path.parent.glob(f"{path.name}*"))
    new_paths = chain([path], (path.with_name(f"{path.name}-{number}") for number in count(2)))
    return next(filter(can_resume, chain(filter(list_checkpoints, existing_paths), new_paths)))


def _update_data_digest(run_directory: Path, training_path: Path) -> None:
    """Updates `run.json`, so that a run resumes after a move changes its relative image paths.

    This is safe because the run's name identifies its rows, and training compares the image bytes.
    """
    from answerme_jax.training.data import identify_data_file

    path = run_directory / _SETTINGS_FILE
    if path.exists():
        settings = read_json(path)
        data = [identify_data_file(training_path)]
        if settings.get("data") != data:
            write_atomically(path, json.dumps(settings | {"data": data}, indent=2, sort_keys=True))
