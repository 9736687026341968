"""Data-parallel inference on one host: one model replica per device group."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, cycle, islice
from typing import Any, NamedTuple

import jax

from answerme_jax.core.answerer import Answer, Answerer, Query
from answerme_jax.core.errors import validate_integer
from answerme_jax.core.images import ImageSources, capture_image, to_image_tuple


class _Replica(NamedTuple):
    device: jax.Device
    model: Answerer


class Replicas:
    """An `Answerer` that assigns batches to replicas round-robin and yields answers in order.

    Args:
        load_model: Loads a model onto a device group, whose first device is then the default.
        device_groups: The devices of each replica.
        batch_size: The default number of queries per batch.
    """

    def __init__(
        self,
        load_model: Callable[[Sequence[jax.Device]], Answerer],
        device_groups: Sequence[Sequence[jax.Device]],
        batch_size: int,
    ) -> None:
        self._batch_size = batch_size
        self._thread_count = len(device_groups)
        self._replicas = []
        for devices in device_groups:
            with jax.default_device(devices[0]):
                self._replicas.append(_Replica(devices[0], load_model(devices)))

    @property
    def settings(self) -> Mapping[str, Any]:
        return self._replicas[0].model.settings

    def ask(
        self, image: ImageSources, question: str, choices: Sequence[str] | None = None
    ) -> Answer:
        return next(self.ask_many([Query(image, question, choices)]))

    def ask_many(
        self, queries: Iterable[Query | tuple[ImageSources, str]], batch_size: int | None = None
    ) -> Iterator[Answer]:
        """Yields the answers in order, reading ahead by `batch_size` queries per replica.

        An exception from a model or from `queries` follows the answers to all earlier queries.
        """
        source_errors: list[Exception] = []

        def iterate_queries() -> Iterator[tuple[Any, ...]]:
            try:
                yield from map(_capture_query, queries)
            except Exception as error:
                source_errors.append(error)

        batch_size = validate_integer("batch_size", batch_size or self._batch_size, 1)
        batches = batched(iterate_queries(), batch_size, strict=False)
        with ThreadPoolExecutor(self._thread_count) as pool:
            futures = (
                pool.submit(_answer_batch, replica, list(batch))
                for batch, replica in zip(batches, cycle(self._replicas), strict=False)
            )
            # With one pending batch per thread, no replica gets two at once.
            pending = deque(islice(futures, self._thread_count))
            while pending:
                answers, error = pending.popleft().result()
                if error is None:
                    pending.extend(islice(futures, 1))
                yield from answers
                if error:
                    raise error
        if source_errors:
            raise source_errors[0]


def _capture_query(query: Query | tuple[ImageSources, str]) -> tuple[Any, ...]:
    images = tuple(map(capture_image, to_image_tuple(query[0])))
    return images, *query[1:]


def _answer_batch(replica: _Replica, queries: list[Any]) -> tuple[list[Answer], Exception | None]:
    """Returns the answers up to the first failed query, and that query's error, if any."""
    answers: list[Answer] = []
    try:
        with jax.default_device(replica.device):
            answers.extend(replica.model.ask_many(queries, len(queries)))
    except Exception as error:
        return answers, error
    return answers, None
