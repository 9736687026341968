"""Identifies PNP-VQA's models by their contents, independently of their paths."""

from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

import jax

from answerme_jax.core.array_types import Params
from answerme_jax.core.hashing import hash_json, hash_params
from answerme_jax.core.pretrained.tokenizer import Tokenizer

# Increment a version when a code change alters the answers of unchanged models and settings.
DEFAULT_PROCEDURE_VERSION = 4
PUBLISHED_PROCEDURE_VERSION = 3


def identify_stage(stage: Any) -> str:
    """Returns a stage's `fingerprint`, with the name of its class if that is a user's own."""
    stage_class = type(stage)
    if stage_class.__module__.partition(".")[0] == __package__:
        return stage.fingerprint
    return hash_json([stage_class.__module__, stage_class.__qualname__, stage.fingerprint])


def hash_model(
    configs: Iterable[Any], params: Params, tokenizer: Tokenizer, commit: str | None
) -> str:
    """Returns a short digest of a network's configuration dataclasses, weights and vocabulary.

    Args:
        configs: Dataclasses. Their values are hashed in field order, without the field names.
        commit: The hub commit that the model was loaded from. It identifies the weights and the
            vocabulary, which are then not read.
    """
    contents = commit or [hash_params(params), tokenizer.compute_digest()]
    dtypes = sorted({str(array.dtype) for array in jax.tree.leaves(params)})  # Shows quantization.
    return hash_json([[astuple(config) for config in configs], contents, dtypes])
