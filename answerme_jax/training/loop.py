"""The training loop, with periodic checkpoints and evaluation."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from answerme_jax.core.errors import InputError, validate_integer
from answerme_jax.core.filesystem import parse_path
from answerme_jax.core.pretrained.tokenizer import JsonTokenizer
from answerme_jax.core.progress import log_message
from answerme_jax.core.runtime.compilation_cache import enable_compilation_cache
from answerme_jax.core.sharding import Partitioning
from answerme_jax.evaluation import task_runs
from answerme_jax.model.checkpoint import CheckpointMetadata
from answerme_jax.model.checkpoint_names import get_checkpoint_path
from answerme_jax.model.config import ModelConfig
from answerme_jax.model.network import AnswerMeNetwork
from answerme_jax.training.best_checkpoint import BestCheckpointKeeper
from answerme_jax.training.checkpoint_writer import CheckpointWriter, can_save_async
from answerme_jax.training.data import TrainData
from answerme_jax.training.feature_cache import FeatureCache
from answerme_jax.training.metric_writer import get_log_directory, open_metric_writer
from answerme_jax.training.optimizer import OptimizerConfig
from answerme_jax.training.periodic_evaluation import PeriodicEvaluator
from answerme_jax.training.preemption import Preempted, ProcessAgreement, defer_stop_signals
from answerme_jax.training.profiler import ProfileConfig, Profiler
from answerme_jax.training.restore import restore_or_initialize
from answerme_jax.training.run_directory import lock_run_directory, write_model_info
from answerme_jax.training.run_plan import RunPlan, plan_run
from answerme_jax.training.step_runner import StepRunner
from answerme_jax.training.trainer import Trainer, TrainState


@dataclass(frozen=True)
class SaveConfig:
    """When to save checkpoints. The last step is always saved.

    Attributes:
        period: Saves every this many steps. None selects a tenth of the run.
        minutes: Also saves when this much time has passed since the previous save.
        keep: The number of most recent checkpoints to keep. None keeps all.
        best_metric: Also keeps the checkpoint with the best value of this evaluation metric, in the
            run's subdirectory `best`. It is `TASK/NAME`, or `NAME` for the mean over the tasks.
        best_mode: Whether the `max` or the `min` of `best_metric` is best.
    """

    period: int | None = None
    minutes: float = 15
    keep: int | None = 10
    best_metric: str | None = None
    best_mode: str = "max"

    def __post_init__(self) -> None:
        for name in "period", "keep":
            if (value := getattr(self, name)) is not None:
                validate_integer(f"SaveConfig.{name}", value, 1)
        if self.best_mode not in ("max", "min"):
            raise InputError(f"SaveConfig.best_mode must be max or min; got {self.best_mode!r}")


def train(
    model: ModelConfig,
    data: TrainData,
    model_dir: str | os.PathLike[str],
    total_steps: int,
    optimizer: OptimizerConfig = OptimizerConfig(),
    partitioning: Partitioning = Partitioning(),
    saving: SaveConfig = SaveConfig(),
    microbatches: int = 1,
    initial_checkpoint: str | None = None,
    count_initial_steps: bool = True,
    eval_data: task_runs.DatasetConfig | None = None,
    eval_period: int | None = None,
    random_seed: int = 0,
    on_start: Callable[[Path], None] | None = None,
    profile: ProfileConfig | None = None,
) -> Path:
    """Trains up to step `total_steps`, resuming from the latest checkpoint in `model_dir`, if any.

    Args:
        microbatches: The number of gradient accumulation steps per batch.
        initial_checkpoint: A run or checkpoint whose weights and vocabulary a new run starts from.
        count_initial_steps: Whether `total_steps` includes that checkpoint's steps, as in t5x.
        eval_data: The data to evaluate on every `eval_period` steps, and after the last step.
        random_seed: Seeds the initialization, the data order, the augmentation and the dropout.
        on_start: Called in process 0 with `model_dir`, once that is locked and matches this run.
        profile: The steps to record with the JAX profiler.

    Returns:
        The path of the last checkpoint.

    Raises:
        InputError: If an argument or the data is invalid, or an update is not finite.
        Preempted: After saving a checkpoint on SIGTERM or SIGINT.
    """
    enable_compilation_cache()
    directory = parse_path(model_dir)
    trainer = Trainer(AnswerMeNetwork(model), optimizer, partitioning, microbatches)

    # 1. Validate the arguments and the data, before anything is written to `directory`.
    plan = plan_run(
        trainer,
        data,
        directory,
        total_steps=total_steps,
        initial_checkpoint=initial_checkpoint,
        count_initial_steps=count_initial_steps,
        random_seed=random_seed,
    )
    trainer = replace(trainer, task_count=len(plan.mixer.task_names))
    evaluator = None
    if eval_data and eval_data.mixture_or_task_name:
        evaluator = PeriodicEvaluator(eval_data, plan.mixer, directory, eval_period)
    elif saving.best_metric:
        raise InputError("SaveConfig.best_metric requires EVAL_MIXTURE_OR_TASK_NAME")

    with lock_run_directory(directory, plan.settings) as run_digest:
        # 2. Restore the latest checkpoint, or initialize a new run.
        trainer, metadata, state = restore_or_initialize(trainer, plan)
        if jax.process_index() == 0:
            write_model_info(directory, trainer.get_state_shapes())
            if on_start:
                on_start(directory)

        # 3. Train.
        metadata = replace(metadata, run=run_digest)
        _run_loop(trainer, metadata, state, plan, saving, evaluator, profile or ProfileConfig())
    return get_checkpoint_path(directory, total_steps)


def _run_loop(
    trainer: Trainer,
    metadata: CheckpointMetadata,
    state: TrainState,
    plan: RunPlan,
    saving: SaveConfig,
    evaluator: PeriodicEvaluator | None,
    profile: ProfileConfig,
) -> None:
    """Trains from `metadata.step`, and after each step saves, stops or evaluates if that is due."""
    tokenizer, image_size = JsonTokenizer(metadata.vocabulary), metadata.config.image_size
    get_features = None
    if plan.data.cache_image_features:
        get_features = FeatureCache(trainer.network, state.variables).get_features
    loader = plan.data.create_loader(
        plan.mixer, tokenizer, image_size, plan.lengths, plan.seed, plan.directory, get_features
    )

    def is_evaluation_due(step: int) -> bool:
        return bool(evaluator and evaluator.is_due(step) and step < plan.total_steps)

    def evaluate_state(metadata: CheckpointMetadata, state: TrainState) -> None:
        if not evaluator:
            return
        scores = evaluator.evaluate(metadata, state.variables)
        metric_writer.write_scalars(metadata.step, scores)
        if saving.best_metric:
            writer.wait_until_finished()  # Concurrent saves would interleave Orbax's barriers.
            keeper = BestCheckpointKeeper(plan.directory, saving.best_metric, saving.best_mode)
            keeper.save_if_best(scores, metadata, state)

    with (
        open_metric_writer(plan.directory, metadata.step) as metric_writer,
        closing(CheckpointWriter(plan.directory, saving.keep, can_save_async(state))) as writer,
        defer_stop_signals() as signals,
        closing(Profiler(profile, get_log_directory(plan.directory))) as profiler,
        closing(StepRunner(trainer, plan, loader, metadata.step, metric_writer)) as runner,
        closing(runner.run_steps(state)) as dispatched_steps,
    ):
        # The previous job may have stopped between this step's save and its evaluation.
        is_resumed = metadata.step > plan.first_step
        if saving.best_metric and is_resumed and is_evaluation_due(metadata.step):
            evaluate_state(metadata, state)
        if profiler.is_toggle_due(metadata.step) and metadata.step < plan.total_steps:
            profiler.toggle_trace()
        agreement = ProcessAgreement(metadata.step)
        save_time = time.monotonic()
        for step, state in dispatched_steps:
            metadata = replace(metadata, step=step)
            writer.check_for_errors()
            should_save = _is_save_step(saving, plan, step)
            should_evaluate = is_evaluation_due(step)
            signal_number = is_overdue = 0
            if should_save or should_evaluate or agreement.is_due(step):
                is_overdue = time.monotonic() - save_time > 60 * saving.minutes
                observed = max(signals, default=0), is_overdue
                signal_number, is_overdue = agreement.gather_maxima(step, *observed)
            if profiler.is_toggle_due(step) and step < plan.total_steps:
                runner.drain()
                profiler.toggle_trace()
            if should_save or is_overdue or signal_number:
                runner.drain()
                loader.save_position(step)
                writer.save(metadata, state)
                save_time = time.monotonic()
            if signal_number:
                log_message(f"stopping at step {step}; run again to resume")
                raise Preempted(128 + signal_number)
            if should_evaluate:
                runner.drain()
                evaluate_state(metadata, state)
        profiler.close()
        evaluate_state(metadata, state)  # Outside the loop, so it also runs if no step was left.


def _is_save_step(saving: SaveConfig, plan: RunPlan, step: int) -> bool:
    period = saving.period or max(1, (plan.total_steps - plan.first_step) // 10)
    return step == plan.total_steps or (step - plan.first_step) % period == 0
