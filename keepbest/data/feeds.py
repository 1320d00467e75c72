"""The feed that suits a recipe's training data."""

from keepbest.data.feed import Feed
from keepbest.data.fetching import is_stream, open_dataset
from keepbest.data.indexed_feed import IndexedFeed
from keepbest.data.row_feed import RowFeed
from keepbest.data.streams.feed import IterableFeed
from keepbest.recipes.context import WorkerContext
from keepbest.recipes.recipe import Recipe


def open_feed(recipe: Recipe, context: WorkerContext, batch_size: int, seed: int) -> Feed:
    if (rows := context.streams.get("train")) is not None:
        return RowFeed(recipe, context, batch_size, seed, rows)
    dataset = open_dataset(recipe, "train")
    return (IterableFeed if is_stream(dataset) else IndexedFeed)(recipe, context, batch_size, seed, dataset)
