"""The feed that suits a recipe's training data."""

from keepbest.data.feed import Feed
from keepbest.data.fetching import is_stream, open_dataset
from keepbest.data.iterable.feed import IterableFeed
from keepbest.data.map_style import IndexedFeed
from keepbest.data.ray_data import RowFeed
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import WorkerContext


def open_feed(recipe: Recipe, context: WorkerContext, batch_size: int, seed: int) -> Feed:
    if "train" in context.streams:
        return RowFeed(recipe, context, batch_size, seed)
    dataset = open_dataset(recipe, "train")
    return (IterableFeed if is_stream(dataset) else IndexedFeed)(recipe, context, batch_size, seed, dataset)
