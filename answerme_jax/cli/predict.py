"""Answer every question in a file, or about a directory of images. Run it again to resume."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from answerme_jax.cli.options import add_model_options, load_model, validate_output_name
from answerme_jax.core.errors import InputError
from answerme_jax.core.filesystem import validate_not_input
from answerme_jax.core.progress import log_message
from answerme_jax.core.questions.containers import is_dataset_directory, list_data_files
from answerme_jax.core.questions.image_directory import DirectoryQuestions
from answerme_jax.core.questions.readers import QuestionFile
from answerme_jax.core.questions.types import Question


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "input_path",
        type=Path,
        metavar="FILE|DIR",
        help="a JSON Lines, CSV, TSV, Excel or Parquet file with `image` and `question` fields, a "
        "benchmark's official question file, a Hugging Face dataset, or a directory of images",
    )
    add(
        "--questions",
        type=Path,
        metavar="FILE",
        help="questions to ask about every image in DIR, one per line",
    )
    add(
        "--out",
        type=validate_output_name,
        required=True,
        help="the prediction file to write or update: .jsonl, .csv, .tsv, .xlsx or .parquet",
    )
    add("--wide", action="store_true", help="write one row per image and one column per question")
    add("--images", type=Path, metavar="DIR", help="the image directory (default: that of FILE)")
    add(
        "--ignore-choices",
        action="store_true",
        help="answer in free text even where FILE has choices, as for A-OKVQA's direct answers",
    )
    add("--limit", type=int, metavar="N", help="answer only the first N questions")
    add("--batch-size", type=int, metavar="N", help="questions per batch")
    add_model_options(parser)


def run_command(args: argparse.Namespace) -> int:
    questions = _open_questions(args)
    _validate_output(args)

    from answerme_jax.evaluation.predict.runner import predict

    summary = predict(
        lambda: load_model(args, replicate=True),
        questions,
        args.out,
        limit=args.limit,
        batch_size=args.batch_size,
        on_error=log_message,
        wide=args.wide,
    )
    message = f"{args.out}: {summary.total - summary.failed:,} of {summary.total:,} answered"
    if resumed_count := summary.total - summary.generated:
        message += f", {resumed_count:,} of them by an earlier run"
    if summary.failed:
        message += f"; {summary.failed:,} failed, and the next run will retry them"
    print(message, file=sys.stderr)
    return 1 if summary.failed else 0


def _validate_output(args: argparse.Namespace) -> None:
    input_paths = [args.questions] if args.questions else list_data_files(args.input_path)
    validate_not_input(args.out, *input_paths)
    if not args.questions and args.input_path.is_dir():
        output_path, shard_path = Path(args.out).resolve(), input_paths[0].resolve()
        is_beside_shards = output_path.parent in (shard_path.parent, args.input_path.resolve())
        if is_beside_shards and output_path.suffix.lower() == shard_path.suffix == ".parquet":
            raise InputError(
                f"{args.out}: would be read as a shard of {args.input_path}; choose an output in "
                "another directory"
            )


def _open_questions(args: argparse.Namespace) -> Iterable[Question]:
    if args.questions is None:
        if args.input_path.is_dir() and not is_dataset_directory(args.input_path):
            raise InputError(f"{args.input_path} is a directory, which requires --questions FILE")
        return QuestionFile(args.input_path, args.images, args.ignore_choices)
    if args.images or args.ignore_choices:
        option = "--images" if args.images else "--ignore-choices"
        raise InputError(
            f"{option} applies to a question file, and cannot be used with --questions"
        )
    return DirectoryQuestions.read(args.input_path, args.questions)
