"""Opens a task, a mixture or a user's files as streams of training examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from answerme_jax.core.errors import InputError, quote_input, validate_integer
from answerme_jax.core.hashing import SHORT_DIGEST_LENGTH, hash_file, hash_json
from answerme_jax.core.pretrained.tokenizer import Tokenizer
from answerme_jax.core.questions.containers import list_data_files
from answerme_jax.training.augmentation import Augmentation, get_augmentation_name
from answerme_jax.training.example_encoding import ExampleEncoder, FeatureGetter
from answerme_jax.training.input_pipeline import BatchLoader
from answerme_jax.training.task_mixer import IndexedTask, StreamedTask, TaskMixer, derive_seed

DEFAULT_LENGTHS = {"inputs": 256, "targets": 64}


class TextRow(NamedTuple):
    """The text features of one row of a user's file."""

    source_location: str
    inputs: str
    targets: str


@dataclass(frozen=True)
class TrainData:
    """The training data and its preprocessing.

    Attributes:
        mixture_or_task_name: A registered name, or one or more question or caption files.
        batch_size: The global batch size, over all devices.
        module: A Python module to import first, which can register tasks.
        task_feature_lengths: The maximum number of `inputs` and `targets` tokens, including the end
            token. Longer texts are truncated and counted. None selects `DEFAULT_LENGTHS`, increased
            to fit every row of a user's files; a resumed run keeps its saved lengths.
        max_shift: The maximum random translation of an image along each axis, in pixels.
        augmentation: A function of an image's resized and translated `uint8` pixels and a
            `np.random.Generator`, which returns pixels of the same shape and dtype. It is called
            from several threads, and must use no other source of randomness.
        use_cached: Whether to stream the tasks from seqio's offline cache.
        worker_count: The number of processes per host that read indexed tasks; 0 uses threads.
            None selects it from the cores and the job's size. It does not affect the batches.
        cache_image_features: Whether to keep each image's features in host memory, so that a frozen
            image encoder runs once per image.
    """

    mixture_or_task_name: str | Sequence[str]
    batch_size: int
    split: str = "train"
    module: str | None = None
    task_feature_lengths: Mapping[str, int] | None = None
    max_shift: int = 0
    augmentation: Augmentation | None = None
    use_cached: bool = False
    worker_count: int | None = None
    cache_image_features: bool = False

    def __post_init__(self) -> None:
        validate_integer("batch_size", self.batch_size, 1)
        validate_integer("max_shift", self.max_shift, 0)
        if self.worker_count is not None:
            validate_integer("worker_count", self.worker_count, 0)
        if self.augmentation is not None and not callable(self.augmentation):
            raise InputError(
                f"augmentation must be a function; got {quote_input(self.augmentation)}"
            )
        if self.task_feature_lengths is not None:
            for feature in DEFAULT_LENGTHS:
                length = self.task_feature_lengths.get(feature)
                validate_integer(f"task_feature_lengths[{feature!r}]", length, 2)

    def open(self, seed: int) -> tuple[TaskMixer, dict[str, Any]]:
        """Returns the mixer of the examples, and the entries of `run.json` that identify them."""
        from answerme_tasks.file_tasks import read_training_examples
        from answerme_tasks.registry import get_task_rates, resolve_tasks_or_files

        name = self.mixture_or_task_name
        settings: dict[str, Any]  # The keys are stored.
        seqio_tasks, paths = resolve_tasks_or_files(name, self.module)
        if seqio_tasks:
            rates = get_task_rates(str(name), self.module, self.split)
            tasks = [
                self._open_task(task, derive_seed(seed, index))
                for index, task in enumerate(seqio_tasks)
                if task.name in rates
            ]
            settings = {"data": name}
        else:
            examples = read_training_examples(paths)
            rates = {"files": 1.0}
            tasks = [IndexedTask("files", examples.reseed, derive_seed(seed, 0))]
            file_identities = [identify_data_file(path) for path in paths]
            settings = {"data": file_identities, "images": examples.hash_images()}
        mixer = TaskMixer(tasks, [rates[task.name] for task in tasks], self.batch_size)
        # Counting a streamed task's examples would take a pass over its split.
        example_counts = dict.fromkeys(mixer.task_names)
        example_counts |= {task.name: len(task.examples) for task in mixer.indexed_tasks.values()}
        settings |= {
            "split": self.split,
            "examples": example_counts,
            "batch_size": self.batch_size,
            "max_shift": self.max_shift,
        }
        # These keys are absent by default, as they are in older runs.
        rates = {task_name: round(rate, 12) for task_name, rate in rates.items()}
        if len(set(rates.values())) > 1:
            settings["rates"] = rates
        if self.augmentation:
            settings["augmentation"] = get_augmentation_name(self.augmentation)
        if self.use_cached:
            settings["use_cached"] = True
        return mixer, settings

    def create_loader(
        self,
        mixer: TaskMixer,
        tokenizer: Tokenizer,
        image_size: int,
        lengths: Mapping[str, int],
        seed: int,
        directory: Path,
        get_features: FeatureGetter | None = None,
    ) -> BatchLoader:
        """Returns the loader of `mixer`'s batches, for the run in `directory`."""
        encoder = ExampleEncoder(
            tokenizer, image_size, dict(lengths), seed, self.max_shift, get_features
        )
        worker_count = 0 if get_features else self.worker_count  # Workers have no accelerator.
        return BatchLoader(mixer, encoder, directory, self.augmentation, worker_count)

    def get_file_rows(self, mixer: TaskMixer) -> list[TextRow]:
        """Returns the texts of the files that `open` read into `mixer`, or [] for a task."""
        from answerme_tasks.registry import resolve_tasks_or_files

        if resolve_tasks_or_files(self.mixture_or_task_name, self.module).tasks:
            return []
        (examples,) = mixer.indexed_examples
        questions = examples.iterate_questions(range(len(examples)))
        return [
            TextRow(question.source_location, example.text, example.target)
            for question, example in zip(questions, examples.iterate_without_images(), strict=True)
        ]

    def _open_task(self, task: Any, seed: int) -> IndexedTask | StreamedTask:
        from answerme_tasks.seqio_adapter.streaming import TaskStream
        from answerme_tasks.seqio_adapter.task import is_indexed

        if is_indexed(task, self.use_cached):
            # Unlike the task, its source has no vocabulary for workers to unpickle.
            return IndexedTask(task.name, partial(task.source.open_split, self.split), seed)
        create_stream = partial(TaskStream, task, self.split, use_cached=self.use_cached)
        create_stream(self.task_feature_lengths or DEFAULT_LENGTHS, seed)  # Validates the task.
        return StreamedTask(task.name, create_stream, seed)


def identify_data_file(path: Path) -> str:
    """Returns the entry for a training file under `data` in `run.json`."""
    digests = list(map(hash_file, list_data_files(path)))
    digest = digests[0] if len(digests) == 1 else hash_json(digests)
    return f"a file with SHA-256 {digest[:SHORT_DIGEST_LENGTH]}"
