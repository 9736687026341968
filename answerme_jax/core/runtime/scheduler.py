"""Runs many queries through batched stages, although each query has its own control flow.

A job is a generator with the sequential logic for one query. It is suspended in `call_stage`
until the scheduler has run that stage on a batch of items from several jobs.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple

from answerme_jax.core.errors import validate_integer
from answerme_jax.core.runtime.devices import bind_default_device, is_cpu_backend

# On an accelerator, the host prepares one batch while the device computes another.
_ACCELERATOR_BATCHES_IN_FLIGHT = 2
_MAX_HOST_THREAD_COUNT = 16

type Stage = tuple[Callable[..., Sequence[Any]], tuple[Hashable, ...]]


class _StageCall(NamedTuple):
    stage: Stage
    item: Any


type Job[Result] = Generator[_StageCall | Callable[[], Any], Any, Result]


def call_stage[Result](
    function: Callable[..., Sequence[Result]], context: tuple[Hashable, ...], item: Any
) -> Job[Result]:
    """Returns the result for `item` of `function(*context, items)`.

    `items` are those of all the jobs that wait for the same `function` and `context`.
    """
    return (yield _StageCall((function, context), item))


def call_on_host_thread[Result](function: Callable[..., Result], *args: Any) -> Job[Result]:
    """Returns `function(*args)`, which runs concurrently with the stages."""
    return (yield partial(function, *args))


def run_job[Result](job: Job[Result]) -> Result:
    """Runs one job on this thread, in batches of one item."""
    result = None
    while True:
        try:
            request = job.send(result)
        except StopIteration as stop:
            return stop.value
        if isinstance(request, _StageCall):
            [result] = _run_stage(request.stage, [request.item])
        else:
            result = request()


def run_jobs[Result](
    jobs: Iterable[Job[Result]], max_job_count: int, max_batch_size: int
) -> Iterator[Result]:
    """Yields the results of `jobs` in order. A job's exception is raised in its turn.

    Args:
        jobs: It is read lazily. Its own exception follows the results of all earlier jobs.
        max_job_count: The maximum number of jobs that have been read but not yielded.
        max_batch_size: The maximum number of items in one call of a stage.
    """
    if validate_integer("batch_size", max_job_count, 1) == 1:  # Its name in `ask_many`.
        yield from map(run_job, jobs)
        return
    unread_jobs = _iterate_with_error_as_job(jobs)
    results = deque[Future[Result]]()
    with _Scheduler(max_batch_size) as scheduler:
        while True:
            while results and results[0].done():
                yield results.popleft().result()
            # The results after a failed job are never yielded.
            while (
                len(results) < max_job_count
                and not scheduler.has_failed_job
                and (job := next(unread_jobs, None))
            ):
                results.append(scheduler.start_job(job))
            if not results:
                return
            if not results[0].done():
                scheduler.advance_jobs()


def _iterate_with_error_as_job[Result](jobs: Iterable[Job[Result]]) -> Iterator[Job[Result]]:
    def raise_error(error: Exception) -> Job[Result]:
        yield from ()
        raise error

    try:
        yield from jobs
    except Exception as error:
        yield raise_error(error)


def _run_stage(stage: Stage, items: list[Any]) -> Sequence[Any]:
    function, context = stage
    return function(*context, items)


class _RunningJob(NamedTuple):
    generator: Job[Any]
    result: Future[Any]


class _Scheduler:
    """Resumes jobs on the calling thread, and runs their stages and host calls on other threads."""

    def __init__(self, max_batch_size: int) -> None:
        self.has_failed_job = False
        self._max_batch_size = max_batch_size
        self._max_batch_count = 1 if is_cpu_backend() else _ACCELERATOR_BATCHES_IN_FLIGHT
        self._stage_pool = ThreadPoolExecutor(self._max_batch_count, "answerme-stage")
        host_thread_count = min(os.process_cpu_count() or 1, _MAX_HOST_THREAD_COUNT)
        self._host_pool = ThreadPoolExecutor(host_thread_count, "answerme-host")
        self._waiting: dict[Stage, list[tuple[_RunningJob, Any]]] = {}
        self._batches: dict[Future[Any], list[_RunningJob]] = {}
        self._host_calls = deque[tuple[Future[Any], _RunningJob]]()

    def __enter__(self) -> _Scheduler:
        return self

    def __exit__(self, *_: object) -> None:
        for pool in self._host_pool, self._stage_pool:
            pool.shutdown(wait=False, cancel_futures=True)

    def start_job[Result](self, generator: Job[Result]) -> Future[Result]:
        job = _RunningJob(generator, Future())
        self._resume_job(job, None)
        return job.result

    def advance_jobs(self) -> None:
        """Starts the batches that are ready, waits for any work to finish, and resumes its jobs."""
        self._start_batches()
        oldest_host_call = [self._host_calls[0][0]] if self._host_calls else []
        wait([*self._batches, *oldest_host_call], return_when=FIRST_COMPLETED)
        # In order, so that the questions about one image stay together.
        while self._host_calls and self._host_calls[0][0].done():
            future, job = self._host_calls.popleft()
            error = future.exception()
            self._resume_job(job, None if error else future.result(), error)
        for future in [future for future in self._batches if future.done()]:
            jobs, error = self._batches.pop(future), future.exception()
            results = [None] * len(jobs) if error else future.result()
            for job, result in zip(jobs, results, strict=True):
                self._resume_job(job, result, error)

    def _start_batches(self) -> None:
        """Starts the largest batches. A partial one waits for any work that could add to it."""
        while self._waiting and len(self._batches) < self._max_batch_count:
            stage = max(
                self._waiting, key=lambda key: min(len(self._waiting[key]), self._max_batch_size)
            )
            calls = self._waiting[stage]
            if len(calls) < self._max_batch_size and (self._batches or self._host_calls):
                return
            batch, calls[:] = calls[: self._max_batch_size], calls[self._max_batch_size :]
            if not calls:
                del self._waiting[stage]
            items = [item for _, item in batch]
            future = self._stage_pool.submit(bind_default_device(_run_stage), stage, items)
            self._batches[future] = [job for job, _ in batch]

    def _resume_job(self, job: _RunningJob, value: Any, error: BaseException | None = None) -> None:
        try:
            request = job.generator.throw(error) if error else job.generator.send(value)
        except StopIteration as stop:
            job.result.set_result(stop.value)
        except Exception as job_error:
            job.result.set_exception(job_error)
            self.has_failed_job = True
        else:
            if isinstance(request, _StageCall):
                self._waiting.setdefault(request.stage, []).append((job, request.item))
            else:
                self._host_calls.append((self._host_pool.submit(request), job))
