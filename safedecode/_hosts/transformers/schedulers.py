"""Finds the scheduler for a call of a transformers model, and with it the cache of earlier calls, where that is safe.

A caller's own model may be trained or adapted between two calls, so each call of it begins with an empty cache. A model
that `load` made keeps its cache for as long as it is unchanged.
"""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from safedecode._hosts.decoding.scheduler import Experience, Scheduler
from .architectures import can_share_passes
from .engine import input_device
from .sharing_engine import SharingEngine
from .single_engine import SingleEngine

_SAMPLED_VALUES = 4  # of each weight


@dataclass
class _Record:
    experience: Experience = field(default_factory=Experience)
    loaded_modules: list[type] | None = None  # the kinds of its modules as `load` returned it
    scheduler: Scheduler | None = None
    fingerprint: object = None  # of the model when that scheduler was made


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def note_loaded(model: Any) -> None:
    """Lets a model of our own making keep its cache from call to call."""
    with _lock:
        _records[model] = _Record(loaded_modules=[type(module) for module in model.modules()])


def keeps_cache(model: Any) -> bool:
    """Whether the model's calls share one scheduler.

    They do not once an adapter has been put into it, since that has switches which we cannot see.
    """
    record = _records.get(model)
    if record is None or record.loaded_modules != [type(module) for module in model.modules()]:
        return False
    return not torch.is_autocast_enabled(input_device(model).type)


def scheduler_for(model: Any) -> Scheduler:
    with _lock:
        record = _records.setdefault(model, _Record())
        if not keeps_cache(model):
            record.scheduler = None
            return _new_scheduler(model, record.experience)
        fingerprint = _fingerprint(model)
        if record.scheduler is None or fingerprint != record.fingerprint:
            record.scheduler = _new_scheduler(model, record.experience)
            record.fingerprint = fingerprint
        return record.scheduler


def _new_scheduler(model: Any, experience: Experience) -> Scheduler:
    engine = SharingEngine(model) if can_share_passes(model) else SingleEngine(model)
    return Scheduler(engine, experience)


def _fingerprint(model: Any) -> object:
    """Returns a value that changes with the model's modules, hooks and weights."""
    modules = list(model.modules())
    hooks = [(*each._forward_hooks, *each._forward_pre_hooks, id(vars(each).get("forward"))) for each in modules]
    weights = [each for each in model.parameters() if type(each) is torch.nn.Parameter and not each.is_meta]
    versions = [(each.data_ptr(), each.is_inference() or each._version) for each in weights]
    # A change through `.data`, as when an adapter is merged, counts as no new version.
    samples = [_sample(each).to(weights[0].device, torch.float32) for each in weights]
    return [id(each) for each in modules[1:]], hooks, versions, torch.cat(samples).tolist()


def _sample(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().reshape(-1)[:: weight.numel() // _SAMPLED_VALUES + 1]
