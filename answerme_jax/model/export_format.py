"""Reads and writes an exported Answer-Me model, which has no optimizer state.

model.safetensors  `params` and `batch_stats`, named by their dotted paths
config.json        The format version, `ModelConfig`, run and step; a student's questions and
                   calibration
tokenizer.json     The vocabulary
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict
from safetensors import SafetensorError
from safetensors.numpy import save_file

from answerme_jax.core.array_types import Params
from answerme_jax.core.errors import InputError
from answerme_jax.core.filesystem import FilePath, write_atomically
from answerme_jax.core.pretrained.hub import ModelFiles
from answerme_jax.core.pretrained.tensor_files import open_tensors
from answerme_jax.core.pretrained.tokenizer import load_tokenizer
from answerme_jax.core.pretrained.weights import ParamMapping, import_params
from answerme_jax.model.config import ModelConfig
from answerme_jax.model.sources import CONFIG_FILE, MODEL_TYPE

FORMAT_VERSION = 1
_WEIGHTS_FILE = "model.safetensors"
_TOKENIZER_FILE = "tokenizer.json"
_IDENTITY_MAPPING = ParamMapping(r"\w+", r"\g<0>")


def fetch_export(name: FilePath) -> Path:
    """Returns the local directory of an exported model. A hub name is downloaded on first use."""
    files = ModelFiles.from_name(name)
    read_config(name)  # Rejects another architecture before its weights are downloaded.
    files.require(_TOKENIZER_FILE)
    return files.require(_WEIGHTS_FILE).parent


def read_config(name: FilePath) -> dict[str, Any]:
    """Returns `config.json`, or raises `InputError` if this version cannot read it."""
    config = ModelFiles.from_name(name).read_config(MODEL_TYPE)
    version, questions = config.get("format_version"), config.get("questions") or []
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{name} has format {version}, which requires a newer answerme-jax")
    if version != FORMAT_VERSION:
        raise InputError(f"{name}: {CONFIG_FILE} was not written by `answerme export`")
    if not isinstance(questions, list) or not all(isinstance(q, str) for q in questions):
        raise InputError(f"{name}: `questions` in {CONFIG_FILE} must be a list of strings")
    return config


def read_metadata_fields(directory: Path) -> dict[str, Any]:
    """Returns the fields of a `CheckpointMetadata`."""
    config = read_config(directory)
    try:
        fields = {name: config[name] for name in ("run", "step")}
        fields["config"] = ModelConfig.from_json(config["model"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{directory / CONFIG_FILE} is invalid ({error!r})") from None
    files = ModelFiles.from_name(directory)
    path = files.require(_TOKENIZER_FILE)
    load_tokenizer(files)  # Validates the file.
    return fields | {"vocabulary": path.read_bytes().decode()}


def read_variables(directory: Path, shapes: Params) -> Params:
    """Returns `params` and `batch_stats`, with the shardings of `shapes`."""
    tensors = open_tensors(ModelFiles.from_name(directory))
    return import_params(
        shapes, tensors, [_IDENTITY_MAPPING], unused_pattern="", checkpoint_name=str(directory)
    )


def write_export(
    directory: Path, fields: dict[str, Any], vocabulary: str, variables: Params
) -> None:
    """Writes the three files. An interruption never pairs new files with old weights.

    Args:
        fields: The contents of `config.json`, other than its type and version.
    """
    directory.mkdir(parents=True, exist_ok=True)
    config = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, **fields}
    tensors = {path: np.asarray(array) for path, array in flatten_dict(variables, sep=".").items()}
    temporary_path = directory / f".{_WEIGHTS_FILE}.incomplete"
    try:
        save_file(tensors, temporary_path, metadata={"format": "flax"})
        (directory / _WEIGHTS_FILE).unlink(missing_ok=True)
        write_atomically(directory / CONFIG_FILE, json.dumps(config, indent=2) + "\n")
        write_atomically(directory / _TOKENIZER_FILE, vocabulary)
        shutil.copymode(directory / CONFIG_FILE, temporary_path)  # `save_file` ignores the umask.
        temporary_path.replace(directory / _WEIGHTS_FILE)
    except SafetensorError as error:
        raise OSError(f"cannot write {directory / _WEIGHTS_FILE}: {error}") from None
    finally:
        temporary_path.unlink(missing_ok=True)
