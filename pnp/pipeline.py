"""Runs the three stages of PNP-VQA (Tiong et al., 2022, Figure 1) in order.

1. `matcher`, image-question matching (Section 3.1): image and question to patch relevance.
2. `captioner`, image captioning (Section 3.2): patches sampled by relevance to captions.
3. `reader`, question answering (Section 3.3): question and captions to the answer.

The paper generates a fixed number of captions. By default, this pipeline instead alternates
stages 2 and 3 in rounds, with early stopping, and then checks the answer against the image.
Each question is a job for `core.runtime.scheduler`, which runs each stage on batches of questions.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from answerme_jax.core.answerer import Answer, Query, validate_choices, validate_text
from answerme_jax.core.errors import InputError
from answerme_jax.core.images import (
    ImageSource,
    ImageSources,
    capture_image,
    read_image,
    to_image_tuple,
)
from answerme_jax.core.runtime.devices import is_cpu_backend
from answerme_jax.core.runtime.scheduler import Job, call_on_host_thread, run_job, run_jobs
from pnp.blip.image_encoding import BlipImage
from pnp.calibration import PNP_CALIBRATION, calibrate_answer
from pnp.captioner.caption_file import CaptionFile
from pnp.captioner.description import Describer
from pnp.captioner.generation import Caption, Captioner, CaptionStream
from pnp.config import PnpConfig
from pnp.fingerprints import DEFAULT_PROCEDURE_VERSION, PUBLISHED_PROCEDURE_VERSION, identify_stage
from pnp.matcher.gradcam import Matcher
from pnp.matcher.heatmap import normalize_relevance
from pnp.question_parsing import (
    ParsedQuestion,
    QuestionType,
    build_presence_question,
    classify_question,
    normalize_published_question,
    parse_question,
)
from pnp.reader.encoder_decoder import Reader
from pnp.reader.protocol import ReaderProtocol, Reading
from pnp.reader.templates import TEMPLATES
from pnp.verifier.rescoring import Verifier

CAPTIONS_PER_ROUND = 24
MAX_ROUNDS = 4
# Stop generating captions below this confidence: such errors come from missing world knowledge,
# which more captions do not supply.
MIN_CONFIDENCE = 0.01
# Also stop at or above these confidences.
STOP_CONFIDENCE = 0.15
CHOICE_STOP_CONFIDENCE = 0.55  # For multiple-choice and yes/no questions.
MAX_BATCH_SIZE = 32


@dataclass(frozen=True)
class PnpVqa:
    """The PNP-VQA pipeline. It implements `Answerer` and `Explainer`.

    To replace a stage, use `dataclasses.replace(model, reader=...)`.

    Attributes:
        caption_file: If set, it supplies the captions, and stages 1 and 2 are skipped.
    """

    matcher: Matcher
    captioner: Captioner
    reader: ReaderProtocol
    config: PnpConfig = field(default_factory=PnpConfig)
    caption_file: CaptionFile | None = None

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """The configuration, the procedure version, and the fingerprint of each stage."""
        settings = self.config.to_json()
        if self.caption_file:
            settings["caption_file"] = self.caption_file.digest
        settings["procedure_version"] = (
            PUBLISHED_PROCEDURE_VERSION if self.config.published else DEFAULT_PROCEDURE_VERSION
        )
        settings["fingerprints"] = {
            "matcher": identify_stage(self.matcher),
            "captioner": identify_stage(self.captioner),
            "reader": identify_stage(self.reader),
        }
        return settings

    def ask(
        self,
        image: ImageSources,
        question: str,
        choices: Sequence[str] | None = None,
        *,
        relevance: ImageSource | None = None,
    ) -> Answer:
        """Answers a question about one image.

        Args:
            choices: Candidate answers to rank. None generates an open-ended answer.
            relevance: A heatmap to sample patches from, instead of the matcher's.

        Returns:
            The answer, with the captions, patches and relevance that it is based on.

        Raises:
            InputError: If an argument is invalid.
        """
        return run_job(self._answer_query(image, question, choices, relevance))

    def ask_many(
        self, queries: Iterable[Query | tuple[ImageSources, str]], batch_size: int | None = None
    ) -> Iterator[Answer]:
        """Yields the answers lazily and in order, working on `batch_size` queries at a time."""
        jobs = (self._answer_query(*query) for query in queries)
        return run_jobs(jobs, batch_size or get_default_batch_size(), MAX_BATCH_SIZE)

    @property
    def patch_grid_size(self) -> int:
        return self.captioner.blip.grid_size

    def compute_relevance(self, image: ImageSource, question: str) -> np.ndarray:
        return self.matcher.relevance(image, question)

    def score_captions(self, answer: Answer) -> list[float]:
        question = self._parse_question(answer.question, list(answer.log_likelihoods or ()))
        return self.reader.support(question.text, answer.captions or [], answer.answer)

    def _answer_query(
        self,
        image: ImageSources,
        question: str,
        choices: Sequence[str] | None = None,
        heatmap: ImageSource | None = None,
    ) -> Job[Answer]:
        question = validate_text(question)
        choices = validate_choices(choices)
        images = to_image_tuple(image)
        if len(images) != 1:
            raise InputError(f"PNP-VQA takes exactly one image; got {len(images)}")
        parsed = self._parse_question(question, choices)
        if self.caption_file:
            answer = yield from self._read_caption_file(
                self.caption_file, images[0], parsed, choices
            )
        elif parsed.type is QuestionType.DESCRIPTION and not self.config.published:
            answer = yield from self._describer.describe_image(images[0])
        else:
            answer = yield from self._run_stages(images[0], parsed, choices, heatmap)
        return replace(answer, question=question)

    def _parse_question(self, question: str, choices: Sequence[str]) -> ParsedQuestion:
        if self.config.published:
            return classify_question(normalize_published_question(question), choices)
        return parse_question(question, choices)

    def _read_caption_file(
        self,
        file: CaptionFile,
        image: ImageSource,
        question: ParsedQuestion,
        choices: Sequence[str],
    ) -> Job[Answer]:
        reading = self.reader.start_reading(question, choices)
        texts = (yield from call_on_host_thread(file.get_captions, image))[: self.config.captions]
        return replace((yield from reading(texts)), captions=texts)

    def _run_stages(
        self,
        source: ImageSource,
        question: ParsedQuestion,
        choices: Sequence[str],
        heatmap: ImageSource | None,
    ) -> Job[Answer]:
        config = self.config
        reading = self.reader.start_reading(question, choices)
        matcher_image, image = yield from call_on_host_thread(
            self._load_image, capture_image(source)
        )

        # Stage 1: image-question matching.
        relevance = yield from self._select_relevance(matcher_image, question.text, heatmap)

        # Stages 2 and 3: image captioning and question answering.
        mixed = config.patches == "mixed" and heatmap is None
        stream = self.captioner.start_stream(image, relevance, config.seed, question.text, mixed)
        if config.captions is None:
            is_closed_ended = question.type in (QuestionType.CHOICE, QuestionType.YES_NO)
            stop_confidence = CHOICE_STOP_CONFIDENCE if is_closed_ended else STOP_CONFIDENCE
            answer, captions = yield from _run_rounds(stream, reading, stop_confidence)
        else:
            captions = yield from stream.generate_exactly(config.captions)
            answer = yield from reading([caption.text for caption in captions])
        texts = [caption.text for caption in captions]

        # The verifier sees the entire image, which a user's heatmap may not allow.
        if self._can_verify and texts and heatmap is None:
            answer = yield from self._verify_answer(image, question, answer, texts)
        patches = [caption.patches for caption in captions]
        return replace(answer, captions=texts, patches=patches, relevance=relevance)

    def _verify_answer(
        self, image: BlipImage, question: ParsedQuestion, answer: Answer, captions: list[str]
    ) -> Job[Answer]:
        if question.type is QuestionType.COUNT and question.counted_phrase:
            presence_question = build_presence_question(question.counted_phrase)
            presence = yield from self.reader.start_reading(presence_question)(captions)
            answer = yield from self._verifier.verify_count(
                image, presence_question, answer, presence
            )
        else:
            answer = yield from self._verifier.verify_answer(image, question, answer)
        return calibrate_answer(answer, question.type, PNP_CALIBRATION)

    @property
    def _can_verify(self) -> bool:
        """The verifier's weights and the calibration were fitted to Flan-T5's scores."""
        is_flan = isinstance(self.reader, Reader) and self.reader.template == TEMPLATES["flan"]
        return self.config.verify and is_flan and not self.config.published

    @cached_property
    def _verifier(self) -> Verifier:
        return Verifier(self.captioner.blip)

    @cached_property
    def _describer(self) -> Describer:
        return Describer(self._verifier.scorer)

    def _load_image(self, source: ImageSource) -> tuple[BlipImage, BlipImage]:
        """Returns the image for the matcher and for the captioner, decoded once."""
        decoded = read_image(source)
        image = self.captioner.blip.load_image(decoded)
        is_shared = self.matcher.blip is self.captioner.blip
        return image if is_shared else self.matcher.blip.load_image(decoded), image

    def _select_relevance(
        self, image: BlipImage, question: str, heatmap: ImageSource | None
    ) -> Job[np.ndarray | None]:
        """Returns the patch sampling weights, or None if no patches are sampled."""
        if heatmap is not None:
            return normalize_relevance(heatmap, self.patch_grid_size)
        if self.config.captions == 0 or self.config.patches == "all":
            return None
        if self.config.patches == "uniform":
            return normalize_relevance(np.ones((1, 1)), self.patch_grid_size)
        if type(self.matcher).relevance is not Matcher.relevance:  # A user's own is not batched.
            return self.matcher.relevance(image.pixels, question)
        return (yield from self.matcher.compute_relevance(image, question))


def get_default_batch_size() -> int:
    """An accelerator gets several batches, so that later rounds of captions still fill one."""
    return 8 if is_cpu_backend() else 4 * MAX_BATCH_SIZE


def _run_rounds(
    stream: CaptionStream, reading: Reading, stop_confidence: float
) -> Job[tuple[Answer, list[Caption]]]:
    """Alternates captioning and reading, and returns the last answer with all the captions.

    An answer stops the rounds if it equals the previous one, or if its confidence is outside
    `[MIN_CONFIDENCE, stop_confidence)`.
    """
    captions: list[Caption] = []
    previous_text = None
    for _ in range(MAX_ROUNDS):
        new_captions = yield from stream.generate_round(CAPTIONS_PER_ROUND)
        captions += new_captions
        answer = yield from reading([caption.text for caption in new_captions])
        is_uncertain = MIN_CONFIDENCE <= answer.confidence < stop_confidence
        if not is_uncertain or answer.answer == previous_text:
            break
        previous_text = answer.answer
    return answer, captions
