"""Forward passes of a model whose weights stay on the host, beside accelerate and diffusers."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import pinflow
from context import Context
from measuring import HAS_GPU, measure, optional, time_only, watch_once
from model import ModelShape
from results import MIB, Measurement, Row
from tensors import DEVICE, link_rates

#: Passes run in a row, so that none begins with weights that were fetched during a pause.
PASSES = 6
FEW_TOKENS = 16
RESIDENT = "weights on the GPU"


@dataclass
class Trial:
    """One way to hold the weights."""

    set_up: Measurement
    #: By the number of tokens.
    passes: dict[int, Measurement]
    #: The most that PyTorch held on the GPU in a pass of few tokens, beyond the test's own tensors.
    device_bytes: int


class Bench:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.link = link_rates(context.settings.size)[0]
        shape = ModelShape.of(context.settings)
        self.model = shape.build()
        self.size = sum(parameter.nbytes for parameter in self.model.parameters())
        self.inputs = {
            count: torch.randint(shape.vocabulary, (1, count), device=DEVICE)
            for count in (FEW_TOKENS, 8192 if context.settings.is_full_size else 32)
        }
        self.expected = {count: self.model(ids)[0] for count, ids in self.inputs.items()}
        self.resident = {count: self.time_pass(self.model, count, PASSES) for count in self.inputs}
        self.model._apply(lambda tensor: pinflow.download(tensor, framework="torch"))

    def time_pass(self, model: Any, tokens: int, passes: int) -> Measurement:
        check = partial(torch.equal, self.expected[tokens])
        return measure(lambda: model(self.inputs[tokens])[0], self.size, 1, check, calls=passes)

    def trial(self, model: Any, set_up: Callable[[Any], Any], passes: int) -> tuple[Trial, Any]:
        """Also gives what ``set_up`` returned."""
        allocated = torch.cuda.memory_allocated()
        measurement, handle = watch_once(lambda: set_up(model), self.size)
        if HAS_GPU:
            torch.cuda.reset_peak_memory_stats()
        trial = Trial(measurement, {}, 0)
        for tokens in self.inputs:
            trial.passes[tokens] = self.time_pass(model, tokens, passes)
            if tokens == FEW_TOKENS:
                trial.device_bytes = torch.cuda.max_memory_allocated() - allocated
        return trial, handle

    def offload(self, **options: Any) -> Trial:
        trial, handle = self.trial(self.model, partial(pinflow.offload, **options), PASSES)
        handle.remove()
        return trial

    def peer(self, library: str, set_up: Callable[[Any, Any], Any]) -> Trial | None:
        with self.context.attempt(library):
            if module := optional(library):
                # A peer changes its model for good, so it gets a copy that shares the weights.
                shared = {id(it): torch.nn.Parameter(it.data) for it in self.model.parameters()}
                return self.trial(copy.deepcopy(self.model, shared), partial(set_up, module), 1)[0]
        return None

    def rows(self, name: str, trial: Trial) -> tuple[Row, dict[int, Row]]:
        """The row of the set-up, and those of the passes."""
        passes = {
            tokens: Row("passes", f"{name}, {tokens:,} tokens", measurement, self.link, unit="ms")
            for tokens, measurement in trial.passes.items()
        }
        passes[FEW_TOKENS].note = f"{trial.device_bytes / 1e9:.2f} GB on the GPU"
        return Row("set-up", f"{name}, set-up", trial.set_up, unit="ms"), passes

    def add_offload(self, trial: Trial, peers: dict[str, Trial | None]) -> None:
        set_up, passes = self.rows("`offload`", trial)
        set_up.note = f"a model of {self.size / 1e9:.2f} GB"
        set_up.peers = {name: peer.set_up if peer else None for name, peer in peers.items()}
        set_up.aim("s", trial.set_up.seconds, most=1)
        added = trial.set_up.peak_host_bytes or 0
        set_up.aim("× the model in host memory", 1 + added / self.size, most=1.1)
        self.context.add(set_up)
        passes[FEW_TOKENS].aim(
            "of the model on the GPU", trial.device_bytes / self.size, most=1 / 3
        )
        for tokens, row in passes.items():
            row.peers = {
                name: peer.passes[tokens] if peer else None for name, peer in peers.items()
            }
            row.peers[RESIDENT] = time_only(self.resident[tokens])
            floor = max(self.size / self.link, self.resident[tokens].seconds)
            row.limit_time("the longer of the link's time and the resident pass", floor, 1.1)
            self.context.add(row)

    def add_variant(self, name: str, trial: Trial, most_of_link_time: float | None = None) -> None:
        set_up, passes = self.rows(name, trial)
        if most_of_link_time:
            passes[FEW_TOKENS].limit_time(
                "the link's time", self.size / self.link, most_of_link_time
            )
        for row in (set_up, *passes.values()):
            self.context.add(row)


def with_accelerate(accelerate: Any, model: Any) -> None:
    accelerate.cpu_offload(model, torch.device(DEVICE))


def with_diffusers(hooks: Any, model: Any) -> None:
    groups = {"offload_type": "block_level", "num_blocks_per_group": 1}
    streams = dict.fromkeys(("use_stream", "record_stream", "non_blocking"), HAS_GPU)
    hooks.apply_group_offloading(model, DEVICE, **groups, **streams)


def run(context: Context) -> None:
    torch.set_grad_enabled(False)
    bench = Bench(context)
    plain = bench.offload()
    half_kept = bench.offload(keep=bench.size // 2)
    packed = bench.offload(pack=True)
    pinflow.trim()
    pinflow.set_pinned_budget(min(256 * MIB, bench.size // 2))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pinned host memory")
        staged = bench.offload()
    peers = {
        "accelerate": bench.peer("accelerate", with_accelerate),
        "diffusers": bench.peer("diffusers.hooks", with_diffusers),
    }
    bench.add_offload(plain, peers)
    bench.add_variant("Half kept", half_kept, 0.6)
    bench.add_variant("Packed", packed, 0.8)
    bench.add_variant("Past the pinned budget", staged)
