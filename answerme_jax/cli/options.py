"""Command-line options that several subcommands share."""

import argparse
from pathlib import Path

from answerme_jax.core.answerer import Answerer
from answerme_jax.loading import load
from pnp.config import PATCH_STRATEGIES

_COMPONENT_HELP = {
    "matcher": "the BLIP model that finds the image patches relevant to a question",
    "captioner": "the BLIP model that captions those patches",
    "reader": "the T5 or GPT model that answers from the captions",
}
_LOAD_OPTIONS = (*_COMPONENT_HELP, "captions", "patches", "seed", "dtype", "exact")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `load_model` reads."""
    add_option = parser.add_argument_group("model options").add_argument
    add_option(
        "--model",
        default="base",
        metavar="NAME|DIR",
        help="a PNP-VQA preset (base, large or paper-{base,large,3b,11b}), blip-vqa, or the "
        "directory or hub name of an Answer-Me or BLIP-VQA model (default: %(default)s)",
    )
    for component, description in _COMPONENT_HELP.items():
        add_option(
            f"--{component}",
            metavar="NAME|PATH",
            help=f"{description}: a Hugging Face model name or a local path",
        )
    add_option(
        "--captions",
        type=int,
        metavar="N",
        help="captions per question; 0 answers from the question only (default: generate until "
        "the answer is confident or stops changing)",
    )
    add_option("--patches", choices=PATCH_STRATEGIES, help="how to sample each caption's patches")
    add_option("--seed", type=int, metavar="N", help="random seed for the captions (default: 0)")
    add_option(
        "--dtype",
        choices=("float32", "bfloat16"),
        help="default: bfloat16 on a TPU or a recent GPU, and float32 otherwise",
    )
    add_option(
        "--exact",
        action=argparse.BooleanOptionalAction,
        help="compute without token merging and int8 products (default: use them on a CPU, for "
        "the default models)",
    )


def load_model(args: argparse.Namespace, replicate: bool = False) -> Answerer:
    """Loads the model that `args` selects. With `replicate`, it uses all local devices."""
    overrides = {name: getattr(args, name) for name in _LOAD_OPTIONS}
    return load(args.model, spread=replicate, **overrides)


def parse_local_path(text: str) -> Path:
    """An argparse type that rejects URLs. `Path` would read `gs://bucket` as a relative path."""
    if "://" in text:
        raise argparse.ArgumentTypeError(f"expected a local path; got {text}")
    return Path(text)


def validate_output_name(name: str) -> str:
    """An argparse type that rejects `-`, which would create a file of that name."""
    if name == "-":
        raise argparse.ArgumentTypeError("expected a file name; standard output is not supported")
    return name
