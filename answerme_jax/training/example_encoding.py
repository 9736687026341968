"""Converts examples to the pixels and tokens of a training batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from answerme_jax.core.errors import InputError
from answerme_jax.core.images import ImageSource, read_image, resize_to_square
from answerme_jax.core.pretrained.tokenizer import Tokenizer
from answerme_jax.core.t5.network import END_ID, UNKNOWN_ID

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheel for ARM Linux.
    simd = None  # type: ignore[assignment, unused-ignore]

if TYPE_CHECKING:
    from answerme_tasks import Example

type FeatureGetter = Callable[[ImageSource], np.ndarray]


@dataclass(frozen=True)
class EncodedRow:
    """One example's tokens, and whether tokenization lost part of its text.

    Attributes:
        index: The row's index in the global batch.
    """

    index: int
    image_count: int
    inputs: list[int]
    targets: list[int]
    is_truncated: bool
    has_unknown_tokens: bool


class EncodedChunk(NamedTuple):
    """Some rows of a batch. Their images are one array, which a worker puts in shared memory."""

    rows: list[EncodedRow]
    images: np.ndarray

    def iterate_rows(self) -> Iterator[tuple[EncodedRow, np.ndarray]]:
        """Yields each row with a view of its images."""
        start = 0
        for row in self.rows:
            yield row, self.images[start : start + row.image_count]
            start += row.image_count


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def tokenize_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Returns all the tokens of `text` with its whitespace collapsed, and the end token."""
    return [*tokenizer.encode(collapse_whitespace(text)), END_ID]


def decode_training_image(source: ImageSource, size: int) -> np.ndarray:
    """Approximates inference's `resize_to_square(read_image(source), size)` in less time."""
    image = read_image(source, min_side=size)
    return resize_to_square(image, size) if simd is None else _resize_with_simd(image, size)


def _resize_with_simd(image: Image.Image, size: int) -> np.ndarray:
    """Applies Pillow's bicubic filter, Catmull-Rom, several times as fast as Pillow."""
    target = Image.new("RGB", (size, size), None)
    algorithm = simd.ResizeAlg.convolution(simd.FilterType.catmull_rom)
    simd.Resizer().resize_pil(image, target, simd.ResizeOptions(resize_alg=algorithm))
    return np.asarray(target)


@dataclass(frozen=True)
class ExampleEncoder:
    """Decodes, translates and tokenizes examples, deterministically in the seed, step and row.

    Attributes:
        lengths: The maximum number of `inputs` and `targets` tokens. Longer texts are truncated.
        max_shift: The maximum random translation of an image along each axis, in pixels.
        get_features: If set, its result replaces the pixels of each image.
    """

    tokenizer: Tokenizer
    image_size: int
    lengths: Mapping[str, int]
    seed: int
    max_shift: int = 0
    get_features: FeatureGetter | None = None

    def encode_examples(self, step: int, examples: Mapping[int, Example]) -> EncodedChunk:
        """Encodes `examples`, whose keys are their indices in the global batch of `step`."""
        rows = [self._encode_text(index, example) for index, example in examples.items()]
        images = []
        for index, example in examples.items():
            try:
                images += [self._encode_image(source, step, index) for source in example.pictures]
            except InputError as error:
                raise InputError(f"example {example.id}: {error}") from None
        return EncodedChunk(rows, np.array(images))

    def _encode_image(self, source: ImageSource, step: int, index: int) -> np.ndarray:
        if self.get_features:
            return self.get_features(source)
        return self._shift_image(decode_training_image(source, self.image_size), step, index)

    def _shift_image(self, pixels: np.ndarray, step: int, index: int) -> np.ndarray:
        """Translates the image of a row, and repeats its edge pixels."""
        if not self.max_shift:
            return pixels
        random_words = np.random.SeedSequence([self.seed, step, index]).generate_state(2)
        positions = np.arange(self.image_size) - self.max_shift
        for axis, offset in enumerate(random_words % (2 * self.max_shift + 1)):
            pixels = pixels.take(positions + offset, axis=axis, mode="clip")
        return pixels

    def _encode_text(self, index: int, example: Example) -> EncodedRow:
        if not example.answers:
            raise InputError(f"example {example.id} has no answer to train on")
        inputs = self._get_tokens(example.text, example.input_tokens)
        targets = self._get_tokens(example.target, example.target_tokens)
        input_length, target_length = self.lengths["inputs"], self.lengths["targets"]
        text = collapse_whitespace(f"{example.text} {example.target}")
        # A task's own vocabulary may lack the byte fallback of the run's tokenizer.
        task_tokens = (*(example.input_tokens or ()), *(example.target_tokens or ()))
        has_unknown_tokens = example.has_lossy_text or UNKNOWN_ID in task_tokens
        return EncodedRow(
            index,
            len(example.pictures),
            _truncate_tokens(inputs, input_length),
            _truncate_tokens(targets, target_length),
            is_truncated=len(inputs) > input_length or len(targets) > target_length,
            has_unknown_tokens=has_unknown_tokens or not self.tokenizer.can_encode(text),
        )

    def _get_tokens(self, text: str, task_tokens: Sequence[int] | None) -> list[int]:
        return tokenize_text(self.tokenizer, text) if task_tokens is None else list(task_tokens)


def _truncate_tokens(tokens: list[int], max_length: int) -> list[int]:
    return tokens if len(tokens) <= max_length else [*tokens[: max_length - 1], END_ID]
