import itertools
import threading
from unittest.mock import patch

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from answerme_jax import InputError
from answerme_jax.core.runtime.scheduler import call_on_host_thread, call_stage, run_job, run_jobs
from tests.support.backends import use_accelerator_code_path

TIMEOUT_SECONDS = 60
# Each step is an operation and its operand.
STEP_LISTS = st.lists(
    st.tuples(st.sampled_from(["add", "multiply", "host"]), st.integers(2, 4)), max_size=6
)


def add_to_each(operand, items):
    return [item + operand for item in items]


def multiply_each(operand, items):
    return [item * operand for item in items]


def raise_error(error, _items=None):
    raise error


def increment(value):
    return call_stage(add_to_each, (1,), value)


def fail_in_job(error):
    yield from increment(0)
    raise error


def fail_in_stage(error):
    return call_stage(raise_error, (error,), None)


def fail_on_host_thread(error):
    return call_on_host_thread(raise_error, error)


FAILING_JOBS = [fail_in_job, fail_in_stage, fail_on_host_thread]


def run_steps(value, steps):
    for operation, operand in steps:
        if operation == "host":
            value = yield from call_on_host_thread(int.__sub__, value, operand)
        else:
            stage = add_to_each if operation == "add" else multiply_each
            value = yield from call_stage(stage, (operand,), value)
    return value


def evaluate_steps(value, steps):
    for operation, operand in steps:
        results = {"add": value + operand, "multiply": value * operand, "host": value - operand}
        value = results[operation]
    return value


@pytest.mark.parametrize("backend", ["cpu", "gpu"])  # One or two batches in flight.
@given(st.lists(STEP_LISTS, max_size=20), st.integers(1, 12), st.integers(1, 5))
def test_run_jobs_any_control_flow_matches_sequential_execution(
    backend, step_lists, max_job_count, max_batch_size
):
    expected = list(itertools.starmap(evaluate_steps, enumerate(step_lists)))
    assert [run_job(run_steps(*pair)) for pair in enumerate(step_lists)] == expected
    jobs = itertools.starmap(run_steps, enumerate(step_lists))
    with patch("jax.default_backend", lambda: backend):
        assert list(run_jobs(jobs, max_job_count, max_batch_size)) == expected


def test_run_jobs_batches_are_full_and_share_one_context():
    batches = []

    def record_batch(parity, items):
        batches.append((parity, items))
        return items

    def run_query(index):
        yield from call_on_host_thread(int)
        return (yield from call_stage(record_batch, (index % 2,), index))

    assert list(run_jobs(map(run_query, range(9)), 9, 4)) == list(range(9))
    assert sorted(batches) == [(0, [0, 2, 4, 6]), (0, [8]), (1, [1, 3, 5, 7])]


def test_run_jobs_on_accelerator_overlaps_two_batches_and_keeps_order():
    has_last_batch_started = threading.Event()

    def block_first_batch(items):
        if 4 in items:
            has_last_batch_started.set()
        if 0 in items:
            assert has_last_batch_started.wait(TIMEOUT_SECONDS)
        return items

    jobs = (call_stage(block_first_batch, (), index) for index in range(6))
    with use_accelerator_code_path():
        assert list(run_jobs(jobs, 6, 2)) == list(range(6))


def test_run_jobs_stage_runs_with_callers_default_device():
    device = jax.local_devices()[0]
    job = call_stage(lambda _: [jax.config.values["jax_default_device"]], (), None)
    with jax.default_device(device):
        assert list(run_jobs([job], 2, 2)) == [device]


@pytest.mark.parametrize("max_job_count", [1, 2, 8])
@pytest.mark.parametrize("create_failing_job", FAILING_JOBS)
def test_run_jobs_first_error_follows_earlier_results(create_failing_job, max_job_count):
    slow_job = run_steps(0, [("add", 2)] * 5)
    failing_jobs = create_failing_job(ValueError("first")), fail_in_job(ValueError("second"))
    results = run_jobs([slow_job, increment(1), *failing_jobs], max_job_count, 4)
    assert [next(results), next(results)] == [10, 2]
    with pytest.raises(ValueError, match="first"):
        next(results)


@pytest.mark.parametrize("max_job_count", [1, 8])
def test_run_jobs_error_of_iterable_follows_earlier_results(max_job_count):
    def iterate_jobs():
        yield from map(increment, range(2))
        raise OSError("unreadable")

    results = run_jobs(iterate_jobs(), max_job_count, 4)
    assert [next(results), next(results)] == [1, 2]
    with pytest.raises(OSError, match="unreadable"):
        next(results)


@pytest.mark.parametrize("max_job_count", [1, 2, 7])
def test_run_jobs_endless_input_is_read_at_most_max_job_count_ahead(max_job_count):
    read_indices = []

    def iterate_jobs():
        for index in itertools.count():
            read_indices.append(index)
            yield run_steps(index, [("add", 0)] * (index % 4))

    results = run_jobs(iterate_jobs(), max_job_count, 3)
    assert read_indices == []
    for index in range(30):
        assert next(results) == index
        assert len(read_indices) <= index + max_job_count


def test_run_jobs_failed_job_stops_reading_of_input():
    def fail_before_first_stage():
        raise InputError("invalid question")
        yield

    jobs = iter([increment(0), fail_before_first_stage(), *map(increment, range(5))])
    results = run_jobs(jobs, 8, 4)
    assert next(results) == 1
    with pytest.raises(InputError):
        next(results)
    assert len(list(jobs)) == 5


def test_run_jobs_closed_early_starts_no_more_batches_and_stops_its_threads():
    stage_threads, processed_items = set(), []

    def record_batch(items):
        stage_threads.add(threading.current_thread())
        processed_items.extend(items)
        return items

    results = run_jobs((call_stage(record_batch, (), index) for index in range(99)), 50, 2)
    assert next(results) == 0
    results.close()
    for thread in stage_threads:
        thread.join(TIMEOUT_SECONDS)
        assert not thread.is_alive()
    assert len(processed_items) < 50


@pytest.mark.parametrize("create_failing_job", [fail_in_job, fail_on_host_thread])
def test_run_jobs_keyboard_interrupt_does_not_wait_for_earlier_jobs(create_failing_job):
    is_released = threading.Event()
    finished_items = []

    def block_until_released(items):
        is_released.wait(TIMEOUT_SECONDS)
        finished_items.extend(items)
        return items

    jobs = [call_stage(block_until_released, (), 0), create_failing_job(KeyboardInterrupt())]
    with use_accelerator_code_path(), pytest.raises(KeyboardInterrupt):
        next(run_jobs(jobs, 2, 1))
    assert finished_items == []
    is_released.set()


def test_run_jobs_negative_job_count_raises():
    with pytest.raises(InputError, match="batch_size must be an integer of at least 1; got -1"):
        list(run_jobs([increment(0)], -1, 4))
