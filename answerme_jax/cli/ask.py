"""Answer questions about one image."""

import argparse
import io
import json
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from answerme_jax.cli.options import add_model_options, load_model
from answerme_jax.core.answerer import Answer, Query, validate_choices, validate_text
from answerme_jax.core.errors import InputError, quote_input
from answerme_jax.core.progress import log_message
from answerme_jax.core.questions.text_files import iterate_lines
from answerme_jax.loading import BLIP_VQA_PRESETS, ModelFamily, get_model_family, is_run_directory

# Matches the arguments, joined by newlines, when the shell has split a question into its words.
_UNQUOTED_QUESTION = re.compile(r"(wh\w+|how|is|are|do|does|can)(\n\S+){2,}", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("image", metavar="IMAGE", help="an image file")
    add("questions", metavar="QUESTION", nargs="*", help="default: one per line of standard input")
    add("--second-image", metavar="IMAGE", help="for an Answer-Me model trained on image pairs")
    add("--choices", metavar="A,B,...", help="answer with the most likely of these choices")
    add(
        "--heatmap",
        metavar="OUT.png",
        type=Path,
        help="write the GradCAM heatmap; later questions use OUT-2.png, OUT-3.png and so on",
    )
    add(
        "--relevance",
        metavar="MAP",
        help="an image to sample patches by, instead of the GradCAM heatmap; brighter pixels are "
        "more relevant",
    )
    add("--json", action="store_true", help="print one JSON object per question")
    add_model_options(parser)


def run_command(args: argparse.Namespace) -> int:
    questions = [validate_text(question) for question in args.questions]
    _validate_arguments(args, questions)
    choices = None if args.choices is None else _parse_choices(args.choices)

    from answerme_jax.core.images import read_image
    from answerme_jax.scripts.heatmap_files import HeatmapWriter

    # Read and validate all input before the model loads, which is slow.
    image = read_image(args.image)
    images = (image, read_image(args.second_image)) if args.second_image else image
    ask_options = {"relevance": read_image(args.relevance)} if args.relevance else {}
    heatmap_writer = None
    if args.heatmap:
        heatmap_writer = HeatmapWriter(args.heatmap, input_paths=[args.image, args.relevance])
        for index in range(len(questions) or 1):
            heatmap_writer.validate_path(index)
    pending_questions = questions or _open_stdin_questions()

    model = load_model(args)
    if len(questions) > 1 and not ask_options:
        answers = model.ask_many(Query(images, question, choices) for question in questions)
    else:  # A line of standard input is answered before the next one is read.
        answers = (
            model.ask(images, question, choices, **ask_options) for question in pending_questions
        )
    for index, answer in enumerate(answers):
        _print_answer(answer, as_json=args.json)
        if heatmap_writer:
            heatmap_writer.write(index, model, image, answer)
    return 0


def _validate_arguments(args: argparse.Namespace, questions: Sequence[str]) -> None:
    if _UNQUOTED_QUESTION.fullmatch("\n".join(questions)):
        raise InputError(f'put each question in quotes: "{" ".join(questions)}"')
    if not Path(args.image).exists() and any(Path(text).is_file() for text in args.questions):
        raise InputError(f"{args.image}: no such file; pass IMAGE first, then the questions")
    if Path(args.image).is_dir():
        raise InputError(f"{args.image} is a directory; use `answerme predict` for a directory")
    # This precedes `get_model_family`, which may download a configuration.
    if args.relevance and (args.model in BLIP_VQA_PRESETS or is_run_directory(args.model)):
        raise InputError(f"--relevance requires PNP-VQA; got --model {args.model}")
    if args.heatmap and get_model_family(args.model) is ModelFamily.ANSWER_ME:
        raise InputError(
            f"--heatmap requires PNP-VQA or BLIP-VQA; --model {args.model} is an Answer-Me run"
        )
    if args.second_image and (family := get_model_family(args.model)) is not ModelFamily.ANSWER_ME:
        raise InputError(f"--second-image requires an Answer-Me model; {family} takes one image")


def _parse_choices(text: str) -> tuple[str, ...]:
    choices = validate_choices(text.split(","))
    if len(choices) == 1:  # This is valid, since `--json` then gives one answer's log-likelihood.
        log_message(
            f"--choices has only one choice, {quote_input(choices[0])}, which is always the "
            "answer; separate choices with commas"
        )
    return choices


def _open_stdin_questions() -> Iterator[str]:
    """Returns a lazy iterator. Unless input is interactive, validates the first question now."""
    questions = _iterate_stdin_questions()
    return questions if sys.stdin.isatty() else chain([next(questions)], questions)


def _iterate_stdin_questions() -> Iterator[str]:
    if sys.stdin.isatty():
        print("Enter one question per line.", file=sys.stderr)
    elif isinstance(sys.stdin, io.TextIOWrapper):
        # Redirected input is UTF-8 in any locale, like a question file.
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape", newline=None)
    is_empty = True
    for line_number, line in enumerate(iterate_lines(sys.stdin, "standard input"), 1):
        if question := line.strip():
            is_empty = False
            yield validate_text(question, f"question on line {line_number} of standard input")
    if is_empty:
        raise InputError("no question was given, as an argument or on standard input")


def _print_answer(answer: Answer, as_json: bool) -> None:
    print(json.dumps(answer.to_json()) if as_json else answer.answer, flush=True)
    if answer.truncated:
        log_message(
            f"the answer to {quote_input(answer.question)} was truncated at the token limit"
        )
