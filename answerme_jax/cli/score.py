"""Score predictions with a benchmark's official metric, and print confidence intervals."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from answerme_jax.cli.options import validate_output_name
from answerme_jax.core.formatting import format_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "predictions",
        type=Path,
        metavar="PREDICTIONS",
        help="the output of `answerme predict` or of another tool, or a submission file",
    )
    add(
        "references",
        type=Path,
        metavar="FILE",
        help="a question file with answers, or a benchmark's official annotation file",
    )
    add(
        "--metric",
        metavar="NAME",
        help="vqa, okvqa, okvqa_stemmed, aokvqa, aokvqa_mc, textvqa, vizwiz, pope, exact, mixed, "
        "gqa, snli_ve, nlvr2, objects, captions (or cider, bleu) or hit_rate (default: inferred "
        "from FILE)",
    )
    add("--json", action="store_true", help="print one JSON object")
    add(
        "--against",
        type=Path,
        metavar="PREDICTIONS",
        help="baseline predictions; adds the paired difference on the questions that both answer",
    )
    add(
        "--submission",
        type=validate_output_name,
        metavar="OUT",
        help="write a file for the evaluation server",
    )
    add(
        "--report",
        type=validate_output_name,
        metavar="OUT.html",
        help="write an HTML report with examples",
    )
    add(
        "--images",
        type=Path,
        metavar="DIR",
        help="the image directory for --report (default: that of FILE)",
    )


def run_command(args: argparse.Namespace) -> int:
    from answerme_jax.evaluation.score.scorer import score_files

    summary = score_files(
        args.predictions,
        args.references,
        args.metric,
        args.against,
        args.submission,
        args.report,
        args.images,
    )
    print(json.dumps(summary) if args.json else "\n".join(_format_summary(summary)))
    if missing_count := summary.get("submission_missing"):
        print(
            f"WARNING: {args.submission} is incomplete: {missing_count:,} of "
            f"{summary['submission_count']:,} questions have no prediction, and the server will "
            "count them as wrong",
            file=sys.stderr,
        )
    return 0


def _format_summary(summary: dict[str, Any]) -> Iterator[str]:
    """Yields the lines of text for the result of `score_files`."""
    counts = (
        f"{format_count(summary['count'], 'question')}, {summary['missing']:,} with no prediction"
    )
    if summary["accuracy"] is None:
        yield f"{counts}; the file has no answers to score against"
    else:
        yield f"{summary['metric']}: {counts}; 95% confidence intervals in parentheses"
        yield from _format_scores(summary["scores"])
        if summary["unscored"]:
            yield f"Not scored, as unlabeled or skipped by the benchmark: {summary['unscored']:,}"
    if summary["unknown"]:
        yield f"Predictions for ids that are not in the file: {summary['unknown']:,}"
    if summary.get("stemmed"):
        sources = [source for source, is_stemmed in summary["stemmed"].items() if is_stemmed]
        yield f"Stemmed: {' and '.join(sources) or 'nothing'}"
    if baseline := summary.get("against"):
        accuracy = summary["compared_accuracy"]
        yield (
            f"Missing predictions: {summary['missing']:,} in PREDICTIONS, "
            f"{baseline['missing']:,} in the --against file"
        )
        yield (
            f"Difference on the {summary['compared']:,} of {summary['count']:,} questions that "
            f"both files answer (accuracy {accuracy['predictions']:.2f} against "
            f"{accuracy['against']:.2f}):"
        )
        yield from _format_scores(summary["differences"], signed=True)


def _format_scores(scores: dict[str, Any], signed: bool = False) -> Iterator[str]:
    """Yields one line per score, with its confidence interval and sample size."""
    from answerme_jax.core.metrics.confidence_intervals import format_estimate

    name_width = max(map(len, scores))
    for name, score in scores.items():
        estimate = format_estimate(score["value"], score["interval"], digits=2, signed=signed)
        yield f"  {name:{name_width}}  {estimate:25}  n = {score['count']:,}"
