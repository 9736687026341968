"""Validates the arguments of a training run and derives its settings, without writing any file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import flatten_dict

from answerme_jax.core.errors import InputError, validate_integer
from answerme_jax.core.filesystem import read_json
from answerme_jax.model.checkpoint import (
    CheckpointMetadata,
    find_checkpoint,
    find_latest_checkpoint,
)
from answerme_jax.model.config import ModelConfig
from answerme_jax.training.data import DEFAULT_LENGTHS, TrainData
from answerme_jax.training.feature_cache import validate_feature_caching
from answerme_jax.training.run_directory import SETTINGS_FILE
from answerme_jax.training.task_mixer import TaskMixer
from answerme_jax.training.tokenization import plan_tokenization
from answerme_jax.training.trainer import Trainer


@dataclass(frozen=True)
class RunPlan:
    """The validated inputs of a training run.

    Attributes:
        lengths: The maximum number of `inputs` and `targets` tokens.
        first_step: The step at which the run began, even if this job resumes it later.
        initial_checkpoint: The checkpoint with the run's initial weights, if any.
        new_metadata: The metadata at `first_step`, or None if `directory` has a checkpoint.
        settings: The contents of `run.json`. Only the schedule may differ when the run resumes.
    """

    directory: Path
    data: TrainData
    mixer: TaskMixer
    lengths: Mapping[str, int]
    seed: int
    first_step: int
    total_steps: int
    initial_checkpoint: Path | None
    new_metadata: CheckpointMetadata | None
    settings: dict[str, Any]


def plan_run(
    trainer: Trainer,
    data: TrainData,
    directory: Path,
    *,
    total_steps: int,
    initial_checkpoint: str | None,
    count_initial_steps: bool,
    random_seed: int,
) -> RunPlan:
    """Opens the training data and returns the run's plan. `loop.train` describes the arguments.

    Raises:
        InputError: If an argument, or a row of a training file, is invalid.
    """
    model_config = trainer.network.config
    seed = validate_integer("random_seed", random_seed, 0, 2**32 - 1)
    validate_integer("total_steps", total_steps, 1)
    _validate_batch_size(data.batch_size, trainer)
    if trainer.optimizer.factory:
        _validate_optimizer_factory(trainer)
    if data.cache_image_features:
        validate_feature_caching(trainer, data)
    mixer, data_settings = data.open(seed)

    initial_path = find_checkpoint(initial_checkpoint) if initial_checkpoint else None
    initial_metadata = _read_initial_metadata(initial_path, model_config) if initial_path else None
    first_step = initial_metadata.step if initial_metadata and count_initial_steps else 0
    if total_steps <= first_step:
        raise InputError(
            f"TRAIN_STEPS must exceed the initial checkpoint's step, {first_step}; "
            f"got {total_steps}"
        )

    if find_latest_checkpoint(directory):
        new_metadata = None
        lengths = data.task_feature_lengths or _read_saved_lengths(directory)
    else:
        metadata, lengths = plan_tokenization(model_config, data, mixer, initial_metadata)
        new_metadata = replace(metadata, step=first_step)

    settings = {  # The keys and the texts are stored.
        "model": model_config.replace_t5(remat=False).to_json(),
        "optimizer": trainer.optimizer.to_settings(),
        "microbatches": trainer.microbatches,
        "seed": seed,
        "initial_checkpoint": initial_metadata
        and f"step {initial_metadata.step} of run {initial_metadata.run}",
        "lengths": dict(lengths),
        **data_settings,
    }
    return RunPlan(
        directory=directory,
        data=data,
        mixer=mixer,
        lengths=lengths,
        seed=seed,
        first_step=first_step,
        total_steps=total_steps,
        initial_checkpoint=initial_path,
        new_metadata=new_metadata,
        settings=settings,
    )


def _validate_batch_size(batch_size: int, trainer: Trainer) -> None:
    microbatch_count = validate_integer("microbatches", trainer.microbatches, 1)
    device_count = trainer.partitioning.create_mesh().shape["data"]
    if batch_size % (device_count * microbatch_count):
        raise InputError(
            f"batch_size must be a multiple of {device_count} data-parallel device(s) times "
            f"{microbatch_count} microbatch(es); got {batch_size}"
        )


def _validate_optimizer_factory(trainer: Trainer) -> None:
    """Traces one update, which fails if the optimizer needs more than gradients and parameters."""
    optimizer = trainer.optimizer
    try:
        shapes = trainer.get_state_shapes()
        params = flatten_dict(shapes.variables["params"], sep="/")
        params = {path: shape for path, shape in params.items() if not optimizer.is_frozen(path)}
        jax.eval_shape(optimizer.build_transformation().update, params, shapes.optimizer, params)
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"OptimizerConfig.factory = {optimizer.to_settings()['factory']} does not give a "
            f"usable optimizer: {str(error).splitlines()[0]}"
        ) from None


def _read_initial_metadata(checkpoint: Path, model_config: ModelConfig) -> CheckpointMetadata:
    metadata = CheckpointMetadata.read(checkpoint)
    saved, requested = (
        flatten_dict(config.architecture.to_json(), sep=".")
        for config in (metadata.config, model_config)
    )
    if names := [name for name in saved | requested if saved.get(name) != requested.get(name)]:
        raise InputError(
            f"the initial checkpoint {checkpoint} differs from the model in size or architecture: "
            f"{', '.join(names)}"
        )
    return metadata


def _read_saved_lengths(directory: Path) -> Mapping[str, int]:
    path = directory / SETTINGS_FILE
    # `lock_run_directory` reports a missing file.
    return (read_json(path) if path.exists() else {}).get("lengths", DEFAULT_LENGTHS)
