"""A recipe with a checkpoint's weights, ready to score or predict."""

from collections.abc import Mapping
from typing import Any

from keepbest.errors import InputError, listing
from keepbest.recipes import randomness
from keepbest.recipes.inspection import build, find_items, weights_of
from keepbest.recipes.recipe import Place, Recipe, Run
from keepbest.store.runs import StoredCheckpoint
from keepbest.tensors.items import kind_of
from keepbest.tensors.loading import restore


def set_up(
    recipe_type: type[Recipe], params: Mapping[str, Any], snapshot: Any, checkpoint: StoredCheckpoint, place: Place
) -> Recipe:
    saved = checkpoint.saved
    run = Run(place, snapshot, saved.step, saved.epoch or 0, checkpoint.run.state.total_steps or max(saved.step, 1))
    recipe = build(recipe_type, params, run)
    randomness.seed_all(checkpoint.manifest.seed or 0, place.device)
    recipe.setup(run)
    return recipe


def load_weights(recipe: Recipe, checkpoint: StoredCheckpoint, place: Place) -> None:
    """The modules, and plain state such as a label list. Optimizers and schedulers are never read."""
    items = find_items(recipe)
    weights = weights_of(items)
    if not weights:
        raise InputError(
            f"{type(recipe).__name__}.setup makes no module with weights, so nothing of {checkpoint} would be used. "
            f"Give it an attribute for each item that it needs, from: {listing(checkpoint.item_names)}."
        )
    state = {
        name: item for name, item in items.items() if kind_of(name, item) == "state" and name in checkpoint.item_names
    }
    restore(checkpoint, weights | state, place.peers)
