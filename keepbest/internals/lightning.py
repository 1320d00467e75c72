"""Lightning's private names."""

from collections.abc import Sequence
from typing import Any


def saves_in_shards(strategy: object) -> bool:
    """ModelParallelStrategy takes `save_distributed_checkpoint` as an argument, and does not show it afterwards."""
    return bool(getattr(strategy, "_save_distributed_checkpoint", False))


def inner_sampler(sampler: Any) -> Any:
    """The user's own, where Lightning has wrapped it to divide it among the ranks."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def training_loader(trainer: Any) -> Any:
    """The `CombinedLoader` that holds the user's loaders."""
    return trainer.fit_loop._combined_loader


def validation_loaders(trainer: Any) -> Sequence[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return list(combined.flattened) if combined is not None else []


def forget_restart(trainer: Any, *, opens_the_data_again: bool) -> None:
    """Lightning makes up for what follows the hooks that it saves in, which would repeat or skip part of a step."""
    for loop in (fit := trainer.fit_loop, fit.epoch_loop, fit.epoch_loop.val_loop):
        loop._restarting = False
        loop.reset_restart_stage()
    fit._resuming_from_checkpoint = not opens_the_data_again


def attach(trainer: Any, module: Any, train: Any, val: Any, datamodule: Any) -> None:
    """What `fit` does before it calls any `setup`."""
    trainer._data_connector.attach_data(module, train, val, datamodule=datamodule)
    trainer.strategy.connect(module)
    trainer._data_connector.prepare_data()


def loaders_of(loop: Any) -> Any:
    """From the data module, the module or the arguments of `fit`. None if none of those has any."""
    source = loop._data_source
    return source.dataloader() if source.is_defined() else None


def before_transfer(module: Any, batch: Any) -> Any:
    """Calls `on_before_batch_transfer`, of the data module if that has one."""
    return module._on_before_batch_transfer(batch)
