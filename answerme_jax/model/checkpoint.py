"""Answer-Me's checkpoint format, and the functions that find and read a checkpoint.

checkpoint_N/
  about/            JSON: the format version and the `CheckpointMetadata`
  variables/        Orbax: `params` and `batch_stats`
  optimizer/        Orbax: the optimizer state, which is read only to resume training
  checksums.json    The SHA-256 of each file in these three items; absent in format 1
  calibration.json  Only for a student: the `PlattScaling` of its confidence

These functions also take an exported model as a checkpoint without an optimizer; see
`export_format.py`.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import orbax.checkpoint as ocp

from answerme_jax.core.array_types import Params
from answerme_jax.core.errors import InputError
from answerme_jax.core.filesystem import (
    is_remote,
    parse_path,
    read_json,
    resolve_path,
    write_atomically,
)
from answerme_jax.core.platt_scaling import PlattScaling
from answerme_jax.model import export_format
from answerme_jax.model.checkpoint_integrity import (
    CHECKSUMS_FILE,
    METADATA_ITEM,
    DamagedCheckpointError,
    verify_arrays,
    verify_checksums,
)
from answerme_jax.model.checkpoint_names import has_checkpoint_name, list_checkpoints
from answerme_jax.model.checkpoint_paths import validate_checkpoint_path
from answerme_jax.model.config import ModelConfig
from answerme_jax.model.network import AnswerMeNetwork
from answerme_jax.model.sources import is_exported_model, is_hub_name
from answerme_jax.model.student_directory import read_run_questions, resolve_student

FORMAT_VERSION = 2
_CALIBRATION_FILE = "calibration.json"
_METADATA_FILE = f"{METADATA_ITEM}/metadata"


@dataclass(frozen=True)
class CheckpointMetadata:
    """The contents of a checkpoint other than its arrays. The field names are stored.

    Attributes:
        vocabulary: The text of a `tokenizer.json`.
        run: A digest of the run's settings. Together with `step`, it identifies the weights.
        step: The number of completed training steps.
    """

    config: ModelConfig
    vocabulary: str
    run: str
    step: int

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self), "config": self.config.to_json()}

    @classmethod
    def read(cls, checkpoint: Path) -> CheckpointMetadata:
        """Returns the metadata of `checkpoint`, or raises `DamagedCheckpointError`."""
        if is_exported_model(checkpoint):
            return cls(**export_format.read_metadata_fields(checkpoint))
        fields = _read_metadata_fields(checkpoint)
        if _has_checksums(checkpoint, fields.pop("format_version")):
            verify_checksums(checkpoint, METADATA_ITEM)
        try:
            return cls(ModelConfig.from_json(fields.pop("config")), **fields)
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedCheckpointError(checkpoint, f"{_METADATA_FILE} is invalid") from error


def find_checkpoint(name: str | os.PathLike[str]) -> Path:
    """Returns `name` if it is a checkpoint, or else the latest checkpoint of the run `name`.

    For an exported model's directory or hub name, it returns the local directory.

    It does not skip a damaged checkpoint, which `CheckpointMetadata.read` and `restore_item`
    reject: an earlier checkpoint would give the answers of a model other than the requested one.

    Raises:
        InputError: If `name` neither is nor contains a committed checkpoint.
    """
    if is_hub_name(name):
        return export_format.fetch_export(name)
    directory = resolve_student(resolve_path(parse_path(name)))
    if is_exported_model(directory):
        return export_format.fetch_export(directory)
    validate_checkpoint_path(directory)
    has_metadata = (directory / METADATA_ITEM).is_dir()
    if not has_metadata and (latest := find_latest_checkpoint(directory)):
        return latest
    if (has_metadata or has_checkpoint_name(directory)) and is_committed(directory):
        return directory
    raise InputError(f"{os.fspath(name)} contains no Answer-Me checkpoint")


def find_latest_checkpoint(directory: Path) -> Path | None:
    """Returns the newest committed checkpoint, without verifying it."""
    return next(filter(is_committed, list_checkpoints(directory)), None)


def is_committed(checkpoint: Path) -> bool:
    """Returns whether the save of `checkpoint` has finished."""
    # Orbax commits a local checkpoint by renaming it, and one in a bucket with a marker file.
    return (checkpoint / "commit_success.txt" if is_remote(checkpoint) else checkpoint).exists()


def verify_checkpoint(checkpoint: Path, *items: str) -> None:
    """Raises `DamagedCheckpointError` if the metadata or one of the array `items` is damaged."""
    validate_checkpoint_path(checkpoint)
    CheckpointMetadata.read(checkpoint)
    format_version = _read_metadata_fields(checkpoint)["format_version"]
    verify_item = verify_checksums if _has_checksums(checkpoint, format_version) else verify_arrays
    for item in items:
        verify_item(checkpoint, item)


def restore_item(item: Path, shapes: Any, verify: bool = True, **options: Any) -> Any:
    """Returns the arrays of one item of a checkpoint, regardless of the mesh that saved them.

    Args:
        item: A subdirectory of a checkpoint, such as `checkpoint_N/variables`.
        shapes: A pytree of `jax.ShapeDtypeStruct` with the shardings to restore into.
        verify: False if `verify_checkpoint` has already checked `item`.
        **options: Arguments for Orbax's `StandardCheckpointer`.
    """
    if is_exported_model(item.parent):
        return export_format.read_variables(item.parent, shapes)
    if verify:
        verify_checkpoint(item.parent, item.name)
    try:
        with ocp.StandardCheckpointer(**options) as checkpointer:
            return checkpointer.restore(resolve_path(item), shapes)
    except Exception as error:  # Orbax and TensorStore raise many types, including `Exception`.
        raise InputError(f"{item}: cannot be read ({str(error).splitlines()[0][:200]})") from error


def read_variables(checkpoint: Path, config: ModelConfig, device: jax.Device) -> Params:
    """Restores `params` and `batch_stats` to `device`, without the job's other processes."""
    sharding = jax.sharding.make_single_device_sharding(device)
    shapes = nn.unbox(AnswerMeNetwork(config).get_variable_shapes())
    shapes = jax.tree.map(lambda shape: shape.update(sharding=sharding), shapes)
    process_index = jax.process_index()
    single_process = ocp.options.MultiprocessingOptions(
        primary_host=process_index, active_processes={process_index}
    )
    return restore_item(checkpoint / "variables", shapes, multiprocessing_options=single_process)


def read_taught_questions(checkpoint: Path) -> list[str]:
    """Returns the questions that a student is restricted to, or [] for any other model."""
    if is_exported_model(checkpoint):
        return export_format.read_config(checkpoint).get("questions") or []
    return read_run_questions(checkpoint.parent)


def read_calibration(checkpoint: Path) -> PlattScaling | None:
    """Returns the scaling of a student's confidence, or None for any other model."""
    path = checkpoint / _CALIBRATION_FILE
    if is_exported_model(checkpoint):
        fields = export_format.read_config(checkpoint).get("calibration")
    else:
        fields = read_json(path) if path.exists() else None
    if fields is None:
        return None
    try:
        return PlattScaling(float(fields["slope"]), float(fields["intercept"]))
    except KeyError, TypeError, ValueError:
        raise InputError(
            f"{checkpoint}: the calibration must have a numeric slope and intercept; got {fields}"
        ) from None


def write_calibration(checkpoint: Path, scaling: PlattScaling) -> None:
    """Stores `scaling`, except in format 1, whose prediction files could then not resume."""
    if (checkpoint / CHECKSUMS_FILE).exists():
        write_atomically(checkpoint / _CALIBRATION_FILE, json.dumps(scaling._asdict()) + "\n")


def _read_metadata_fields(checkpoint: Path) -> dict[str, Any]:
    try:
        fields = dict(json.loads((checkpoint / _METADATA_FILE).read_bytes()))
        is_newer = fields["format_version"] > FORMAT_VERSION
    except FileNotFoundError, NotADirectoryError, KeyError, TypeError, ValueError:
        cause = f"{_METADATA_FILE} is missing or invalid"
        raise DamagedCheckpointError(checkpoint, cause) from None
    if is_newer:
        version = fields["format_version"]
        raise InputError(f"{checkpoint} has format {version}, which requires a newer answerme-jax")
    return fields


def _has_checksums(checkpoint: Path, format_version: int) -> bool:
    # The version is tested too, so that a missing checksums file counts as damage after format 1.
    return format_version != 1 or (checkpoint / CHECKSUMS_FILE).exists()
