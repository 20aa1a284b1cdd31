"""The one training loop. It trains one method for one schedule."""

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
from ucvme.datasets.batches import Batches
from ucvme.devices import autocast, precision_used, reusing_memory, seed_torch
from ucvme.errors import Interrupted, UserError
from ucvme.methods.base import Batch, Method, Terms
from ucvme.models.adapters import fixed_layers_cast
from ucvme.progress import progress_bar
from ucvme.training.checkpoint import Checkpoints, Progress
from ucvme.training.options import Schedule
from ucvme.training.signals import deferred_signals
from ucvme.training.step import Stepper
from ucvme.weights import Weights, load_snapshot, snapshot

GPU_SYNC_EVERY = 20  # steps between looks at the loss, each of which waits for the device
SAVING_SHARE = 0.03  # on a fast card, saving at every validation would take longer than the steps
log = logging.getLogger(__name__)


def validation_steps(config: Schedule) -> list[int]:
    even = np.linspace(0, config.steps, config.validations + 1).round().astype(int).tolist()
    return sorted(set(even) - {0})


class Trainer:
    """`validate` scores the method as it stands at a step; `on_history` hears of each new entry."""

    def __init__(
        self,
        method: Method,
        batches: Batches,
        validate: Callable[[int], dict[str, float]] | None = None,
        checkpoints: Checkpoints | None = None,
        on_history: Callable[[list[dict[str, float]]], None] | None = None,
    ) -> None:
        self.method, self.batches, self.validate = method, batches, validate
        self.checkpoints, self.on_history = checkpoints, on_history
        self.config, self.device = method.config, batches.device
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
            self.method.before_scoring(self._plain(self.batches.examples.labeled))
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

    def _steps(self, bar: tqdm, signals: list[int]) -> None:
        config, progress, end = self.config, self.progress, self.config.steps
        period_ends = validation_steps(config)
        views = self.method.unlabeled_views if config.unlabeled_weight else ()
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

    def train(self, title: str = "Training") -> Progress:
        """Run or resume the steps, and leave the method at its best checkpoint, ready to score."""
        if self.progress.step:
            log.info("Resuming at step %d of %d.", self.progress.step, self.config.steps)
        bar = progress_bar(title, self.config.steps, self.progress.step, brief=False)
        in_bf16 = precision_used(self.device, self.config.precision) == "bf16"
        with reusing_memory(), fixed_layers_cast(self.method.train(), in_bf16):
            with bar, deferred_signals() as signals:
                self._steps(bar, signals)
            if self.best is None:
                self.progress.best_step = self.config.steps
            else:
                load_snapshot(self.method, self.best)
            examples, started = self.batches.examples, time.perf_counter()
            with self._scoring():
                self.method.finish(self._plain(examples.labeled), self._plain(examples.unlabeled))
            self.progress.seconds += time.perf_counter() - started
        self.stepper.optimizer.zero_grad()
        return self.progress
