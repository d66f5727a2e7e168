"""A learned map while a bandit plays: its networks, one for each run, and their trainings.

A training works on copies, so any thread may run it.
"""

import copy
import math
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils._python_dispatch import TorchDispatchMode

from torchbandits.features.maps.learned import (
    ACTIONS,
    INPUTS,
    LearnedMap,
    TrainingOptions,
    feeds_a_network,
    linear_or_first,
)
from torchbandits.features.maps.steps import unit_length
from torchbandits.policies.base import SPREAD
from torchbandits.policies.history import History, Rows
from torchbandits.problem import Layout, Problem
from torchbandits.randomness import seeded_generator
from torchbandits.reindexing import Change, inherit_state
from torchbandits.state import Stateful, Tensors

BLOCK = 1_024  # rows that a network is given at a time, outside training
LARGEST_SCORE = 1e3  # in standard units; a wild prediction must not overflow an agent's sums


@contextmanager
def drawing_from(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """Seeds the global generators, and puts them back. No other thread may draw meanwhile."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.set_rng_state(generator.get_state())
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(generator.initial_seed())
        yield


class OwnGenerator(TorchDispatchMode):
    """In this thread alone, random numbers on the CPU come from `generator`. It is slow."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator, self.has_drawn = generator, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None:
            for form in (func, getattr(func.overloadpacket, "generator", func)):
                if any(argument.name == "generator" for argument in form._schema.arguments):
                    self.has_drawn = True
                    return form(*args, **kwargs | {"generator": self.generator})
        return func(*args, **kwargs)


class RewardNetworks(nn.Module):
    """Each has a user's body, and a linear head that predicts rewards.

    The head has an output for each arm in the per-arm form, and one in the shared form.
    """

    def __init__(self, name: str, learned: LearnedMap, sizes: list[int], problem: Problem) -> None:
        """`sizes` holds the number of inputs in each of a body's arguments."""
        super().__init__()
        self.sizes, inputs = sizes, sum(sizes)
        # From a mean square length of 1 to about unit variance.
        self.gain = math.sqrt(inputs) if learned.adapts_to_inputs else 1.0
        self.binary, self.per_arm = problem.reward == "binary", problem.per_arm
        self.exclusive = problem.exclusive and problem.per_arm
        outputs = problem.arms if problem.per_arm else 1
        options = learned.options(name, problem.recipe)
        self.bodies, self.heads = nn.ModuleList(), nn.ModuleList()
        for run in range(problem.runs):
            generator = seeded_generator(problem.seed, f"{name}/{run}")
            with OwnGenerator(generator), torch.device("cpu"), torch.inference_mode(False):
                body = learned.build(inputs, options)
                self.bodies.append(body.to("cpu", problem.dtype).eval())
                hidden = _width(self.bodies[run], sizes, problem.dtype)
                self.heads.append(nn.Linear(hidden, outputs, dtype=problem.dtype))
        self.width = hidden + outputs
        for weight in self.heads.parameters():  # random ones would be noise for a selector to fit
            nn.init.zeros_(weight)
        is_plain = learned.is_perceptron and not self.bodies[0][1].state_dict()  # type: ignore[index]
        self.is_batched = is_plain and problem.runs > 1

    def features(self, x: Tensor) -> Tensor:
        """The last layer and the predictions: `[runs, batch, inputs]` -> `[runs, batch, width]`."""
        hidden, scores = self._evaluate(x)
        if self.binary:
            scores = scores.softmax(-1) if self.exclusive else scores.sigmoid()
        return torch.cat([unit_length(hidden), scores.clamp(-LARGEST_SCORE, LARGEST_SCORE)], -1)

    def forward(self, x: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        """The sum of the runs' mean losses. `arm` and `reward` are `[runs, batch]`."""
        return self.losses(x, arm, reward).mean(-1).sum()

    def losses(self, x: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        """Of each row, `[runs, batch]`."""
        scores, arm = self._evaluate(x)[1], arm.unsqueeze(-1)
        played = (scores.gather(-1, arm) if self.per_arm else scores).squeeze(-1)
        if self.exclusive:  # the log odds of the played arm under a softmax
            played = played - scores.scatter(-1, arm, -torch.inf).logsumexp(-1)
        return self.loss(played, reward)

    def loss(self, scores: Tensor, reward: Tensor) -> Tensor:
        loss = functional.binary_cross_entropy_with_logits if self.binary else functional.mse_loss
        return loss(scores, reward, reduction="none")

    def is_finite(self, run: int) -> bool:
        state = [*self.bodies[run].state_dict().values(), *self.heads[run].parameters()]
        return all(part.isfinite().all() for part in state if isinstance(part, Tensor))

    @torch.no_grad()
    def inherit(self, old: Self, change: Change) -> None:
        """Weights are replaced and never written to, so the bodies can be shared."""
        source, target = (change.arms.source, change.arms.target) if self.per_arm else ([0], [0])
        self.bodies = old.bodies
        for new, kept in zip(self.heads.parameters(), old.heads.parameters(), strict=True):
            new[target] = kept[source]

    def stored(self) -> Tensors:
        """Copies, since a safetensors file takes no two tensors that share memory."""
        return {key.replace(".", "/"): value.clone() for key, value in self.state_dict().items()}

    def restore(self, tensors: Tensors) -> None:
        try:
            self.load_state_dict({key.replace("/", "."): value for key, value in tensors.items()})
        except RuntimeError as error:
            raise ValueError(str(error)) from None

    def _evaluate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_batched:
            x = x * self.gain
            for layers in zip(*self.bodies, strict=True):
                x = _linear(layers, x) if isinstance(layers[0], nn.Linear) else layers[0](x)
            return x, _linear(self.heads, x)
        pairs = zip(self.bodies, x, strict=True)
        hidden = [
            body(*(part * self.gain for part in z.split(self.sizes, -1))) for body, z in pairs
        ]
        scores = [head(rows) for head, rows in zip(self.heads, hidden, strict=True)]
        return torch.stack(hidden), torch.stack(scores)


def _linear(layers: Iterable[Any], x: Tensor) -> Tensor:
    """Each run's `nn.Linear` on its own rows, `[runs, batch, inputs]`, in one product."""
    weights, biases = zip(*((layer.weight, layer.bias) for layer in layers), strict=True)
    return torch.baddbmm(torch.stack(biases).unsqueeze(1), x, torch.stack(weights).mT)


def _width(body: nn.Module, sizes: list[int], dtype: torch.dtype) -> int:
    inputs = " and ".join(map(str, sizes))
    try:
        with torch.no_grad():
            output = body(*(torch.zeros(2, size, dtype=dtype, device="cpu") for size in sizes))
    except (RuntimeError, TypeError, IndexError) as error:
        raise ValueError(f"its network fails on {inputs} inputs: {error}") from error
    if not (isinstance(output, Tensor) and output.ndim == 2 and len(output) == 2):
        raise ValueError(f"its network must turn [batch, {inputs}] into [batch, width]")
    return output.shape[1]


class Trained(NamedTuple):
    """Where training has failed, `networks` has a run's old weights, and `fault` says why."""

    networks: RewardNetworks
    training_loss: Tensor  # of the new weights on all rows, `[runs]`
    validation_loss: Tensor  # of the old weights on the rows that they were not trained on
    fault: str | None


@dataclass(frozen=True, eq=False)
class Training:
    """`networks` is a copy that nothing else uses. It has not seen the last `unseen` rows."""

    networks: RewardNetworks
    rows: Rows
    unseen: int
    options: TrainingOptions
    generator: torch.Generator
    in_background: bool

    def start(self) -> Callable[[], Trained]:
        """Returns a function that waits for the outcome. Dropping that ends the work."""
        if not self.in_background:
            return self.run
        outcome, unwanted, process = Future[Trained](), threading.Event(), os.getpid()

        def work() -> None:
            try:
                outcome.set_result(self.run(unwanted))
            except BaseException as error:  # the thread that waits must not wait for ever
                outcome.set_exception(error)

        def wait() -> Trained:
            if os.getpid() == process:
                with suppress(CancelledError):
                    return outcome.result()
            return self.run()  # no thread did the work: this is a fork, or the main thread ended

        threading.Thread(target=work, name="torchbandits training").start()
        weakref.finalize(wait, unwanted.set)
        return wait

    @torch.inference_mode(False)
    def run(self, unwanted: threading.Event | None = None) -> Trained:
        old, rewards = self.networks, self.rows.rewards
        losses, new = self._losses(old), copy.deepcopy(old)
        before, validation = losses.mean(-1), losses[:, -self.unseen :].mean(-1)
        try:
            self._fit(new, unwanted)
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            return Trained(old, before, validation, f"failed in training ({cause})")
        after = self._losses(new).mean(-1)
        rise = self.options.allowed_rise * old.loss(torch.zeros_like(rewards), rewards).mean(-1)
        is_good = after.isfinite() & (after <= before.nan_to_num(math.inf) + rise)
        diverged = [run for run, good in enumerate(is_good) if not (good and new.is_finite(run))]
        for run in diverged:
            new.bodies[run], new.heads[run] = old.bodies[run], old.heads[run]
            after[run] = before[run]
        fault = "diverged or gave NaN (try a lower learning_rate)" if diverged else None
        return Trained(new, after, validation, fault)

    def _fit(self, networks: RewardNetworks, unwanted: threading.Event | None) -> None:
        """AdamW, at a rate that falls to 0."""
        options, rows, generator = self.options, self.rows, self.generator.clone_state()
        passes = math.ceil(options.epochs * rows.size / options.batch_size)
        steps = min(max(passes, options.min_steps), options.max_steps)
        shape = steps, options.batch_size
        picks = torch.randint(rows.size, shape, generator=generator, device="cpu")
        weights, rate, decay = networks.parameters(), options.learning_rate, options.weight_decay
        optimiser = torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True)
        schedule = CosineAnnealingLR(optimiser, steps)
        with self._drawing(networks.train(), generator), torch.enable_grad():
            for batch in picks.to(rows.arms.device):
                if unwanted and (unwanted.is_set() or not threading.main_thread().is_alive()):
                    raise CancelledError
                networks(*rows.at(batch)).backward()
                optimiser.step()
                optimiser.zero_grad()
                schedule.step()
        networks.eval()

    def _drawing(self, networks: nn.Module, generator: torch.Generator) -> AbstractContextManager:
        """`OwnGenerator` slows every operation, so it is only for networks that draw."""
        if not self.in_background:
            return drawing_from(generator, self.rows.arms.device)
        if not self.rows.arms.is_cpu:
            return nullcontext()
        trial_networks = copy.deepcopy(networks)
        with OwnGenerator(torch.Generator("cpu")) as trial:
            trial_networks(*self.rows.at(torch.tensor([0, -1], device="cpu")))
        return OwnGenerator(generator) if trial.has_drawn else nullcontext()

    @torch.no_grad()
    def _losses(self, networks: RewardNetworks) -> Tensor:
        blocks = zip(*(part.split(BLOCK, 1) for part in self.rows), strict=True)
        return torch.cat([networks.losses(*block) for block in blocks], -1)


class TrainedMap(Stateful):
    """Training begins when `seen` rewards reach `due`, on the `taken` rows of the history.

    Its outcome takes effect at once. In the `background` of a thread, that is `options.delay`
    rewards later, so the time that it takes changes no decision.
    """

    counters = ("seen", "due", "began", "taken", "learned")
    losses: Tensor  # in training and in validation, `[2, runs]`

    def __init__(self, name: str, learned: LearnedMap, problem: Problem, background: bool) -> None:
        super().__init__()
        self.name, self.problem, self.options = name, problem, learned.options(name, problem.recipe)
        if learned.inputs is None:
            learned = replace(learned, inputs=self.options.inputs)
        self.background, self.source = background, Source(problem.layout, name, learned)
        self.networks = RewardNetworks(name, learned, self.source.sizes, problem).eval()
        self.width = self.networks.width + problem.layout.shared
        self.history = History(problem, self.source.inputs + problem.layout.shared)
        losses = torch.zeros(2, problem.runs, dtype=problem.dtype, device="cpu")
        self.register_buffer("losses", losses)
        self.seen, self.due, self.taken = 0, self.options.first_refresh, 0
        self.began = self.learned = 0  # `seen` as the last training began, and the last to end
        self._outcome: Callable[[], Trained] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds no thread, and so starts an unfinished training again."""
        return super().__getstate__() | {"_outcome": None}

    def train(self, mode: bool = True) -> Self:
        """A parent's `train()` must not turn dropout on."""
        return self

    def features(self, inputs: Tensor) -> Tensor:
        """From `source`'s columns: `[runs or 1, batch, columns]` -> `[runs, batch, width]`."""
        inputs, count = inputs.expand(self.problem.runs, -1, -1), self.source.inputs
        with torch.set_grad_enabled(inputs.requires_grad):
            features = self.networks.features(inputs[..., :count])
        if not features.is_cpu:  # looking would wait for the device; training reports the fault
            features = features.nan_to_num(0, 0, 0)
        elif not math.isfinite(features.detach().sum()):
            self._warn("gave NaN or infinity, which count as 0")
            features = features.nan_to_num(0, 0, 0)
        shared = inputs[..., count:]
        return torch.cat([features, shared], -1) if shared.numel() else features

    def past(self) -> Rows:
        """The history, with the features that the networks give now."""
        rows = self.history.rows
        if not rows.size:
            return rows._replace(columns=rows.columns.new_zeros(*rows.arms.shape, self.width))
        blocks = [self.features(block) for block in rows.columns.split(BLOCK, 1)]
        return rows._replace(columns=torch.cat(blocks, 1))

    def remember(self, columns: Tensor, arm: Tensor, reward: Tensor) -> None:
        """Store a round that the policy has been scored on. `columns` is the played arms'."""
        self.history.append(self.source(columns), arm, reward)
        self.seen += 1

    def refresh(self) -> bool:
        """Do what is due after a reward. Says whether the weights have changed."""
        if self.began == self.learned:
            if self.seen < self.due:
                return False
            self.history.keep_last(self.options.memory)
            self.began, self.taken = self.seen, self.history.size
            self.due = self.seen + math.ceil(self.taken * self.options.growth) - self.taken
        self._outcome = self._outcome or self._start()  # a saved state holds no thread
        delay = self.options.delay if self.background else 0
        if self.seen < min(self.began + delay, self.due - 1):
            return False
        trained = self._outcome()
        self.networks, self.learned, self._outcome = trained.networks, self.began, None
        self.losses = torch.stack([trained.training_loss, trained.validation_loss])
        if trained.fault is not None:
            self._warn(f"{trained.fault} after {self.began:,} rewards: it keeps its last weights")
        return True

    def inherit(self, old: Self, change: Change) -> None:
        """A training that was under way begins again, on the arms that there are now."""
        inherit_state(self, old, change)
        self.taken = old.history.carried(old.history.rows.at(slice(old.taken)), change.arms).size
        if not self.taken:
            self.began = self.learned

    def diagnostics(self) -> dict[str, Tensor]:
        if not (self.taken and self.learned):
            return {}
        tags = f"learned/{self.name}/training_loss", f"learned/{self.name}/validation_loss"
        return dict(zip(tags, self.losses, strict=True))

    def _start(self) -> Callable[[], Trained]:
        columns, arms, rewards = self.history.rows.at(slice(self.taken))
        if self.problem.reward == "real":  # in standard units, whatever their own
            spread, mean = torch.std_mean(rewards, -1, correction=0, keepdim=True)
            rewards = (rewards - mean) * SPREAD / spread.where(spread > 0, 1)
        rows = Rows(columns[..., : self.source.inputs], arms, rewards.to(columns))
        generator = seeded_generator(self.problem.seed, f"{self.name}/at {self.began}")
        with torch.inference_mode(False):
            networks = copy.deepcopy(self.networks)
        unseen = self.began - self.learned
        return Training(networks, rows, unseen, self.options, generator, self.background).start()

    def _warn(self, fault: str) -> None:
        warnings.warn(f"learned map {self.name!r} {fault}", stacklevel=2)


class Source(nn.Module):
    """Reads a network's `inputs` from a bank's columns, followed by those that all maps share.

    `names` are the maps that it reads, one for each of the network's arguments, of these `sizes`.
    """

    picked: Tensor
    divisors: Tensor | None  # the column of each input's constant, which was 1 before any scaling

    def __init__(self, layout: Layout, name: str, learned: LearnedMap) -> None:
        super().__init__()
        self.names = source_names(layout.names, name, learned)
        rows = [row[row >= 0] for row in (layout.index[layout.position(n)] for n in self.names)]
        own, divisors = [row[: len(row) - layout.shared] for row in rows], None
        shared = rows[0][len(own[0]) :]
        if feeds_a_network(self.names[0]):
            divisors = torch.cat([row[-1].repeat(len(row) - 1) for row in own])
            own = [row[:-1] for row in own]
        self.sizes = [len(row) for row in own]
        self.inputs = sum(self.sizes)
        self.register_buffer("picked", torch.cat([*own, shared]), persistent=False)
        self.register_buffer("divisors", divisors, persistent=False)

    def forward(self, columns: Tensor) -> Tensor:
        """`[..., bank's columns]` -> `[..., inputs + shared]`"""
        picked = columns.index_select(-1, self.picked)
        if self.divisors is not None:
            picked[..., : self.inputs] /= columns.index_select(-1, self.divisors)
        return picked


def source_names(names: Sequence[str], name: str, learned: LearnedMap) -> list[str]:
    """Which of the maps `names` the learned map `name` reads."""
    if isinstance(learned.inputs, str | int):
        return [str(learned.inputs)]
    if own := [name + suffix for suffix in (INPUTS, ACTIONS) if name + suffix in names]:
        return own
    if learned.inputs is not None:
        raise ValueError("nothing evaluates its inputs: pass the features through split_learned")
    return [linear_or_first([each for each in names if not feeds_a_network(each)])]
