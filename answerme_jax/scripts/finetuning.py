"""Trains Answer-Me on question or caption files, with the gin configuration of a model size."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from answerme_jax.core.filesystem import FilePath, parse_path
from answerme_jax.scripts.gin_config import parse_gin, resolve_arguments, write_config

if TYPE_CHECKING:
    from answerme_jax.model.config import ModelConfig


class TrainingPreset(NamedTuple):
    """Default training settings for one model size on a single machine."""

    step_count: int
    batch_size: int


PRESETS_BY_SIZE = {
    "tiny": TrainingPreset(step_count=6000, batch_size=32),
    "small": TrainingPreset(step_count=2000, batch_size=16),
    "base": TrainingPreset(step_count=2000, batch_size=8),
    "3x": TrainingPreset(step_count=2000, batch_size=8),
}
DEFAULT_SIZE = "small"
_WARMUP_STEPS = 100


def train_on_files(
    files: Sequence[FilePath],
    model_dir: FilePath,
    size: str,
    step_count: int,
    seed: int,
    extra_bindings: Mapping[str, Any],
    source: ModelConfig | None = None,
) -> Path:
    """Trains with `runs/finetune.gin`, or resumes the run in `model_dir`.

    Args:
        files: Question or caption files.
        size: A key of `PRESETS_BY_SIZE`.
        step_count: The number of steps, excluding those of an initial checkpoint.
        extra_bindings: Values by gin name. They override this function's bindings.
        source: A model whose image size, fusion type and ViT override those of `size`.

    Returns:
        The directory of the last checkpoint.
    """
    bindings = {
        "MODEL_DIR": str(model_dir),
        "MIXTURE_OR_TASK_NAME": [str(Path(file).absolute()) for file in files],
        "TRAIN_STEPS": step_count,
        "BATCH_SIZE": PRESETS_BY_SIZE[size].batch_size,
        "INITIAL_CHECKPOINT_PATH": None,
        "RANDOM_SEED": seed,
        "train.count_initial_steps": False,
        "OptimizerConfig.warmup_steps": _WARMUP_STEPS,
        **extra_bindings,
    }
    gin_files = [f"models/answerme_{size}.gin", "runs/finetune.gin"]
    if source:
        bindings["ModelConfig.image_size"] = source.image_size
        bindings["ModelConfig.fusion"] = source.fusion
    if source and source.vit:
        gin_files.append("models/vit_encoder.gin")
        bindings["ModelConfig.pretrained_vit"] = source.pretrained_vit
        bindings |= {f"VitEncoderConfig.{k}": value for k, value in asdict(source.vit).items()}
    parse_gin(gin_files, [f"{name} = {value!r}" for name, value in bindings.items()])
    return train_from_gin()


def train_from_gin() -> Path:
    """Trains with the current gin configuration, and returns the last checkpoint's directory."""
    from answerme_jax.training.loop import train

    return train(**resolve_arguments(train), on_start=write_config)


def read_model_config(run_directory: str) -> ModelConfig | None:
    """Returns the config of a run or a checkpoint, or None if there is no intact checkpoint."""
    from answerme_jax.model.checkpoint import CheckpointMetadata
    from answerme_jax.model.checkpoint_integrity import DamagedCheckpointError
    from answerme_jax.model.checkpoint_names import list_checkpoints
    from answerme_jax.model.student_directory import resolve_student

    directory = resolve_student(parse_path(run_directory))
    for checkpoint in [*list_checkpoints(directory), directory]:
        with suppress(DamagedCheckpointError):  # Training reports it and uses an earlier one.
            return CheckpointMetadata.read(checkpoint).config
    return None


def infer_size(config: ModelConfig) -> str | None:
    """Returns the size with the architecture of `config`, apart from ViT and fusion, or None."""
    import gin

    from answerme_jax.model.config import ModelConfig

    for size in PRESETS_BY_SIZE:
        parse_gin([f"models/answerme_{size}.gin"])
        candidate = gin.get_configurable(ModelConfig)(fusion=config.fusion)
        if config.vit:
            candidate = replace(candidate, vit=config.vit, image_size=config.image_size)
        if candidate.architecture == config.architecture:
            return size
    return None
