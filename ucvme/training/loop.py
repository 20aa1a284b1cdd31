"""The one training loop. It knows no method and no kind of data."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from ucvme import parallel
from ucvme.config import Config
from ucvme.datasets.batches import Batches
from ucvme.errors import Interrupted, UserError
from ucvme.methods.base import Batch, Method, Terms
from ucvme.progress import progress_bar
from ucvme.training.checkpoint import Checkpoints, Progress, Weights, load_snapshot, snapshot
from ucvme.training.machine import (
    autocast,
    deferred_signals,
    fixed_layers_cast,
    reusing_memory,
    seed_torch,
)
from ucvme.training.step import Stepper

GPU_SYNC_EVERY = 20  # steps between looks at the loss, each of which waits for the device
SAVING_SHARE = 0.03  # on a fast card, saving at every validation would take longer than the steps
log = logging.getLogger(__name__)


def validation_steps(config: Config) -> list[int]:
    """Evenly spaced, and at the end of a first round."""
    even = np.linspace(0, config.steps, config.validations + 1).round().astype(int).tolist()
    return sorted({*even, config.first_round} - {0})


class Trainer:
    """`validate` scores the method as it stands at a step; `on_history` hears of each new entry;
    `between_rounds` says whether it has readied the unlabelled rows for a second round."""

    def __init__(
        self,
        method: Method,
        batches: Batches,
        validate: Callable[[int], dict[str, float]] | None = None,
        checkpoints: Checkpoints | None = None,
        on_history: Callable[[list[dict[str, float]]], None] | None = None,
        between_rounds: Callable[[], bool] | None = None,
    ) -> None:
        self.between_rounds = between_rounds
        self.method, self.batches, self.validate = method, batches, validate
        self.checkpoints, self.on_history = checkpoints, on_history
        self.config, self.device = batches.config, batches.device
        self.stepper = Stepper(method, self.device, batches.assemble)
        self.progress = Progress()
        self.best: Weights | None = None
        if checkpoints:
            self.progress, self.best = checkpoints.restore(method, self.stepper.optimizer)

    def _seed(self, step: int) -> None:
        """Each step has its own seed, so a resumed run needs no saved random state."""
        sequence = np.random.SeedSequence([self.config.seed, parallel.rank(), step])
        seed_torch(int(sequence.generate_state(1)[0]), self.device)

    def _plain(self, rows: np.ndarray) -> Iterator[Batch]:
        return map(self.method.through_trunk, self.batches.plain(rows))

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        if parallel.world_size() > 1:  # BatchNorm statistics differ between processes
            for buffer in self.method.buffers():
                torch.distributed.broadcast(buffer, 0)
        self.method.eval()
        with torch.no_grad(), autocast(self.device, self.config.precision):
            yield

    @contextmanager
    def _scoring_on_the_clock(self) -> Iterator[None]:
        started = time.perf_counter()
        with self._scoring():
            yield
        self.progress.seconds += time.perf_counter() - started

    def _add_up(self, pending: list[Terms]) -> None:
        values = torch.stack([torch.stack(list(terms.values())) for terms in pending]).tolist()
        for shares in zip(*parallel.gather(values), strict=True):
            self.progress.step += 1
            for name, value in zip(pending[0], np.mean(shares, 0).tolist(), strict=True):
                if not math.isfinite(value):
                    raise UserError(
                        f"The {name} loss became {value} at step {self.progress.step}. The last "
                        "good checkpoint is kept. Try a lower --lr, in a new run."
                    )
                self.progress.sums[name] = self.progress.sums.get(name, 0.0) + value
        pending.clear()

    def _end_period(self) -> None:
        """Add an entry to the history, and keep the weights if they are the best so far."""
        progress, started = self.progress, time.perf_counter()
        with self._scoring():
            self.method.before_scoring(self._plain(self.batches.split.labeled))
            scores = self.validate(progress.step) if self.validate else {}
        self.method.train()
        steps = progress.step - (progress.history[-1]["step"] if progress.history else 0)
        entry = {"step": progress.step, "seconds": progress.seconds}
        entry |= {name: total / steps for name, total in progress.sums.items()}
        entry |= {f"val_{name}": value for name, value in scores.items()}
        progress.history.append(entry | {"val_seconds": time.perf_counter() - started})
        progress.sums = {}
        score = scores.get(self.config.select_by, math.nan)
        if math.isfinite(score) and (progress.best_score is None or score < progress.best_score):
            progress.best_score, progress.best_step = score, progress.step
            self.best = snapshot(self.method)
        if self.on_history:
            self.on_history(progress.history)

    def _save(self) -> None:
        if not nn.utils.get_total_norm(self.stepper.parameters).isfinite():
            raise UserError(
                f"The weights stopped being finite at step {self.progress.step}. The last good "
                "checkpoint is kept. Try a lower --lr, in a new run."
            )
        if self.checkpoints:
            self.checkpoints.save(self.method, self.stepper.optimizer, self.progress, self.best)

    def _steps(self, bar: tqdm, signals: list[int], end: int) -> None:
        config, progress = self.config, self.progress
        period_ends = [*validation_steps(config), end]
        views = () if progress.labels_alone else self.method.unlabeled_views
        pending: list[Terms] = []
        saved = tick = time.perf_counter()
        saving = 0.0
        for step in range(progress.step, end):
            self._seed(step)
            pending.append(self.stepper(step, self.batches.draw(step, views)))
            bar.update()
            ends_period = step + 1 in period_ends
            if self.device.type == "cuda" and len(pending) < GPU_SYNC_EVERY and not ends_period:
                continue
            self._add_up(pending)
            if ends_period:
                self._end_period()
                if progress.best_score is not None:
                    bar.set_postfix(
                        {f"best_{config.select_by}": progress.best_score}, refresh=False
                    )
            now = time.perf_counter()
            progress.seconds, tick = progress.seconds + now - tick, now
            stop = max(parallel.gather(max(signals, default=0)))
            is_cheap = saving <= max(SAVING_SHARE * (now - saved), 0.1)
            if (
                stop
                or step + 1 == end
                or (ends_period and is_cheap)
                or now - saved >= config.save_seconds
            ):
                self._save()
                saved = time.perf_counter()
                saving = saved - now
            if stop:
                raise Interrupted(stop)

    def _round(self, bar: tqdm, end: int) -> None:
        """Outside a round, all is saved, so signals may act at once."""
        self.method.train()
        with deferred_signals() as signals:
            self._steps(bar, signals, end)

    def _rounds(self, bar: tqdm) -> None:
        config, progress = self.config, self.progress
        self._round(bar, config.first_round)
        if self.between_rounds and progress.step == config.first_round:
            with self._scoring_on_the_clock():
                progress.labels_alone = not self.between_rounds()
        self._round(bar, config.steps)
        # Networks that are still learning are held back by fixed pseudo-labels.
        was_taught = self.between_rounds and not progress.labels_alone
        if was_taught and self.best and progress.best_step <= config.first_round:
            log.info("The pseudo-labels did not help. Repeating their round on labels alone.")
            if progress.step == config.steps:
                load_snapshot(self.method, self.best)
            bar.total = 2 * config.steps - config.first_round
            self._round(bar, 2 * config.steps - config.first_round)

    def train(self, title: str = "Training") -> Progress:
        """Run or resume the steps, and leave the method at its best checkpoint, ready to score."""
        if self.progress.step:
            log.info("Resuming at step %d of %d.", self.progress.step, self.config.steps)
        bar = progress_bar(title, self.config.steps, self.progress.step, brief=False)
        with reusing_memory(), fixed_layers_cast(self.method, self.device, self.config.precision):
            with bar:
                self._rounds(bar)
            if self.best is None:
                self.progress.best_step = self.config.steps
            else:
                load_snapshot(self.method, self.best)
            split = self.batches.split
            with self._scoring_on_the_clock():
                self.method.finish(self._plain(split.labeled), self._plain(split.unlabeled))
        self.stepper.optimizer.zero_grad()
        return self.progress
