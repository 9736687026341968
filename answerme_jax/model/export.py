"""`answerme export`: converts a checkpoint to a directory that can be published on the hub."""

from pathlib import Path

from answerme_jax.core.errors import InputError
from answerme_jax.core.filesystem import FilePath, is_remote, validate_overwrite
from answerme_jax.model.sources import CONFIG_FILE, is_exported_model, is_hub_name
from answerme_jax.model.student_directory import read_agreement


def export_model(run: FilePath, output_directory: Path) -> None:
    """Writes the model that `--model run` loads, and its model card, to `output_directory`.

    Raises:
        InputError: If `run` has no intact checkpoint, or `output_directory` contains other files.
    """
    _validate_output_directory(output_directory)
    if not (is_hub_name(run) or is_remote(run) or Path(run).expanduser().exists()):
        raise InputError(f"{run} contains no Answer-Me checkpoint; it does not exist")

    # Imported after the validation, because JAX and Orbax take seconds to import.
    import jax

    from answerme_jax.core.runtime.devices import get_host_device
    from answerme_jax.model import export_format
    from answerme_jax.model.checkpoint import (
        CheckpointMetadata,
        find_checkpoint,
        read_calibration,
        read_taught_questions,
        read_variables,
    )
    from answerme_jax.model.model_card import write_model_card

    checkpoint = find_checkpoint(run)
    metadata = CheckpointMetadata.read(checkpoint)
    device = get_host_device() or jax.local_devices()[0]
    variables = read_variables(checkpoint, metadata.config, device)
    questions = read_taught_questions(checkpoint)

    fields = {"model": metadata.config.to_json(), "run": metadata.run, "step": metadata.step}
    if questions:
        fields["questions"] = questions
    if calibration := read_calibration(checkpoint):
        fields["calibration"] = calibration._asdict()
    export_format.write_export(output_directory, fields, metadata.vocabulary, variables)
    parameter_count = sum(array.size for array in jax.tree.leaves(variables["params"]))
    write_model_card(
        output_directory, metadata, parameter_count, questions, read_agreement(checkpoint)
    )


def _validate_output_directory(directory: Path) -> None:
    """Raises `InputError` unless `directory` is writable, and is new, empty or an earlier export.

    Hidden entries are ignored, so it may be a new Git repository.
    """
    paths = directory.iterdir() if directory.is_dir() else ()
    names = [path.name for path in paths if not path.name.startswith(".")]
    if names and not is_exported_model(directory):
        raise InputError(
            f"--out {directory} contains unrelated files, such as {min(names)}; use a new or "
            "empty directory"
        )
    validate_overwrite(directory / CONFIG_FILE, "export", lambda _: True)
