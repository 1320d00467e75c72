"""Lightning's private names."""


def saves_in_shards(strategy: object) -> bool:
    """ModelParallelStrategy takes `save_distributed_checkpoint` as an argument, and does not show it afterwards."""
    return bool(getattr(strategy, "_save_distributed_checkpoint", False))
