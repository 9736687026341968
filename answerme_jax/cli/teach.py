"""Distill a large model into a fast Answer-Me model, by pseudo-labeling a directory of images."""

import argparse
from pathlib import Path
from typing import Any

from answerme_jax.cli.options import add_model_options, load_model, parse_local_path
from answerme_jax.core.answerer import Answerer
from answerme_jax.core.errors import InputError, validate_integer
from answerme_jax.core.formatting import format_count
from answerme_jax.core.progress import log_message
from answerme_jax.core.questions.containers import list_data_files
from answerme_jax.core.questions.readers import validate_image_directory
from answerme_jax.distillation.options import (
    DEFAULT_EPOCH_COUNT,
    DEFAULT_TEACHER,
    MIN_DEFAULT_STEP_COUNT,
    MISSING_INPUT_MESSAGE,
    RequestedOptions,
    TeacherOptions,
    normalize_teacher_options,
)
from answerme_jax.scripts.finetuning import DEFAULT_SIZE, PRESETS_BY_SIZE

_LABEL_BY_REPORT_KEY = {
    "agreement": "student",
    "most_common": "most frequent label per question",
    "difference": "difference",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "An existing --out keeps its teacher, labels, size, steps and seed by default."
    add = parser.add_argument
    add("image_directory", type=Path, nargs="?", metavar="IMAGES", help="a directory of images")
    add(
        "--questions",
        type=Path,
        metavar="FILE",
        help="questions to ask about every image, one per line",
    )
    add(
        "--labels",
        type=Path,
        metavar="FILE",
        help="existing predictions or labels to train on, instead of loading a teacher; IMAGES and "
        "--questions are then optional",
    )
    add(
        "--out",
        type=parse_local_path,
        required=True,
        metavar="DIR",
        help="the output directory; pass it as --model to use the student",
    )
    add("--size", choices=PRESETS_BY_SIZE, help=f"the student's size (default: {DEFAULT_SIZE})")
    add(
        "--steps",
        type=int,
        metavar="N",
        help=f"training steps (default: {DEFAULT_EPOCH_COUNT} epochs, and at least "
        f"{MIN_DEFAULT_STEP_COUNT} steps)",
    )
    add_model_options(parser)
    # This replaces the shared `--model` by one without a default value.
    parser.add_argument_group("teacher", conflict_handler="resolve").add_argument(
        "--model",
        metavar="NAME|DIR",
        help=f"the teacher: any model that `ask` takes (default: {DEFAULT_TEACHER}, or base if an "
        "option of PNP-VQA is given)",
    )


def run_command(args: argparse.Namespace) -> int:
    if args.steps is not None:
        validate_integer("--steps", args.steps, 1)
    if args.seed is not None:
        validate_integer("--seed", args.seed, 0, 2**32 - 1)
    _validate_inputs(args)
    requested = RequestedOptions(_get_teacher_options(args), args.labels, args.size, args.steps)
    if requested.labels and requested.selects_teacher:
        log_message("--labels loads no teacher, so the model options are ignored")

    from answerme_jax.distillation.pipeline import distill_student

    def load_teacher(options: TeacherOptions) -> Answerer:
        return load_model(argparse.Namespace(**vars(args) | options), replicate=True)

    result = distill_student(
        load_teacher, args.image_directory, args.questions, args.out, requested
    )
    _print_report(result.report)
    return 1 if result.failed_count else 0


def _validate_inputs(args: argparse.Namespace) -> None:
    """Reports a missing input before the slow import of the pipeline."""
    # An existing --out may store a label file.
    if not (args.labels or (args.image_directory and args.questions) or args.out.exists()):
        raise InputError(MISSING_INPUT_MESSAGE)
    if args.image_directory:
        validate_image_directory(args.image_directory)
    for path in filter(None, (args.questions, args.labels)):
        list_data_files(path)


def _get_teacher_options(args: argparse.Namespace) -> TeacherOptions:
    """Returns the model options that are on the command line."""
    parser = argparse.ArgumentParser()
    add_model_options(parser)
    names = vars(parser.parse_args([]))
    return normalize_teacher_options({name: getattr(args, name) for name in names})


def _print_report(report: dict[str, Any]) -> None:
    """Prints the contents of `agreement.json`."""
    from answerme_jax.core.metrics.confidence_intervals import format_estimate

    print(
        f"Agreement with the labels on {format_count(report['count'], 'question')} about "
        f"{format_count(report['pictures'], 'held-out image')} (95% confidence intervals):"
    )
    for key, label in _LABEL_BY_REPORT_KEY.items():
        estimate = format_estimate(
            report[key], report[f"{key}_interval"], signed=key == "difference"
        )
        print(f"  {label:34}{estimate}")
