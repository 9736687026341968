"""Pads encoded rows to a batch, with the smallest bucketed shapes that fit every process's rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from answerme_jax.core.nn.padding import pad_sequences, round_up_to_bucket
from answerme_jax.model.network import Batch
from answerme_jax.training.example_encoding import EncodedChunk

# Each bucket of `max_second_images` is another compilation of the train step.
_SECOND_IMAGE_BUCKET_COUNT = 4


class LostTextCounts(NamedTuple):
    """The number of examples in a global batch that lost text. The field names are metric names."""

    truncated_examples: int
    unknown_token_examples: int


class BatchSummary(NamedTuple):
    """The sizes that some rows need, and counts of those rows."""

    input_length: int
    target_length: int
    max_second_images: int  # In any data shard.
    row_count: int
    truncated_count: int
    unknown_count: int

    def scale_lost_text_counts(self, batch_size: int) -> LostTextCounts:
        """Corrects for model parallelism, with which several processes count the same rows."""
        counts = self.truncated_count, self.unknown_count
        return LostTextCounts(*(count * batch_size // self.row_count for count in counts))


def summarize_chunks(chunks: Sequence[EncodedChunk], rows_per_shard: int) -> BatchSummary:
    rows = [row for chunk in chunks for row in chunk.rows]
    second_images = Counter(row.index // rows_per_shard for row in rows if row.image_count > 1)
    return BatchSummary(
        input_length=max(len(row.inputs) for row in rows),
        target_length=max(len(row.targets) for row in rows),
        max_second_images=max(second_images.values(), default=0),
        row_count=len(rows),
        truncated_count=sum(row.is_truncated for row in rows),
        unknown_count=sum(row.has_unknown_tokens for row in rows),
    )


def merge_summaries(
    summaries: Sequence[BatchSummary], lengths: Mapping[str, int], rows_per_shard: int
) -> BatchSummary:
    """Returns the summary of all processes' rows, with each size rounded up to a bucket."""
    sizes, counts = np.hsplit(np.array(summaries), 2)
    input_length, target_length, second_images = sizes.max(0).tolist()
    bucket_size = -(-rows_per_shard // _SECOND_IMAGE_BUCKET_COUNT)
    return BatchSummary(
        min(round_up_to_bucket(input_length, 16), lengths["inputs"]),
        min(round_up_to_bucket(target_length, 4, growth=4), lengths["targets"]),
        min(second_images + -second_images % bucket_size, rows_per_shard),
        *counts.sum(0).tolist(),
    )


def collate_chunks(
    chunks: Sequence[EncodedChunk],
    indices: Sequence[int],
    task_indices: Sequence[int],
    summary: BatchSummary,
) -> Batch:
    """Returns the rows of `chunks` in the order of `indices`, padded to the sizes in `summary`."""
    rows_by_index = {row.index: (row, images) for c in chunks for row, images in c.iterate_rows()}
    rows, row_images = zip(*(rows_by_index[index] for index in indices), strict=True)
    image_count = 2 if summary.max_second_images else 1
    pixels = np.zeros_like(row_images[0], shape=(len(rows), image_count, *row_images[0].shape[1:]))
    for output, images in zip(pixels, row_images, strict=True):
        output[: len(images)] = images
    host_arrays: Any = (
        pixels,
        np.arange(image_count) < np.array([[row.image_count] for row in rows]),
        pad_sequences([row.inputs for row in rows], summary.input_length),
        pad_sequences([row.targets for row in rows], summary.target_length),
        np.array(task_indices, np.int32),
    )
    return Batch(*host_arrays)
