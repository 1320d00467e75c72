"""What a validation yields, wherever it is done, and what early stopping makes of its scores."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from keepbest.config.schema import Config
from keepbest.data.splits import Split
from keepbest.errors import InputError
from keepbest.evaluation.score import score
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import WorkerContext
from keepbest.state.traces import Traces
from keepbest.store.differences import accepting
from keepbest.store.ranking import cost
from keepbest.system.logs import Warnings


def open_splits(
    recipe: Recipe, context: WorkerContext, config: Config, batch_size: int, limit: int | None = None
) -> list[Split]:
    """That of the run's metric is the first."""
    return [
        Split(recipe, name, context, batch_size, purpose="validation", limit=limit, slices=config.slices)
        for name in config.validated or ["val"]
    ]


class Validator:
    """One worker's part in the validations of a run."""

    def __init__(self, config: Config, rank: int) -> None:
        self._config, self._warnings = config, Warnings(speaks=rank == 0)
        self._data: str | None = None

    def scores(self, splits: Sequence[Split], traces: Traces) -> dict[str, Any]:
        """As fields of a manifest. A collective."""
        with traces.of_validation():
            scored = {split.name: score(split) for split in splits}
        if any(splits[0].context.peers.gather(traces.scored_other_weights)):
            self._refuse_other_weights()
        for split, scores in scored.items():
            for key, reason in ((key, tally.score.reason) for key, tally in scores.tallies.items()):
                if reason:
                    self._warnings.once(f"{split}_{key} is undefined, since {reason}.")
        before, self._data = self._data, scored[splits[0].name].data
        if before not in (None, self._data):
            self._warnings.once(
                "The validation data has changed since the last validation. Scores on different data are not ranked "
                f'together, so only the newest count as best. Define fingerprint("{splits[0].name}") if they are '
                "comparable."
            )
        return {
            "metrics": {name: value for scores in scored.values() for name, value in scores.metrics.items()},
            "data": self._data,
            "data_by_split": {name: scores.data for name, scores in scored.items() if len(scored) > 1},
        }

    def _refuse_other_weights(self) -> None:
        message = (
            "eval_step scores other weights than the model's, and swaps them out again, so a checkpoint would not hold "
            "the weights that earned its score. Keep those in a copy of the model that is an attribute of its own, and "
            "score that."
        )
        if not self._config.accepts("state"):
            advice = f"Add {accepting([*self._config.accept, 'state'])} to go on all the same."
            raise OtherWeightsError(f"{message}\n{advice}")
        self._warnings.once(message)


class OtherWeightsError(InputError):
    """The scores are of weights that no checkpoint holds."""


class Patience(NamedTuple):
    best: float | None = None  # As a cost.
    stale: int = 0  # The validations since then.

    def after(self, metrics: Mapping[str, float], config: Config) -> Self:
        watched, rule = config.checkpoint, config.early_stopping
        if not (watched.metric and watched.mode):
            return self
        value = cost(metrics[watched.metric], watched.mode)
        if math.isfinite(value) and (self.best is None or value < self.best - (rule.min_delta if rule else 0)):
            return self._replace(best=value, stale=0)
        return self._replace(stale=self.stale + 1)

    def has_run_out(self, config: Config) -> bool:
        return config.early_stopping is not None and self.stale >= config.early_stopping.patience

    def in_words(self, config: Config) -> str:
        return f"Stopped early: {config.checkpoint.metric} had not improved for {self.stale} validations."


def patience_after(scores: Mapping[int, float], changes: Iterable[int], config: Config) -> Patience:
    """From a run's scores by step, as its loop would have counted them. Settings changed after the `changes` steps.

    Those that came after it ran out are not counted, since they were taken only because its verdict was late.
    """
    patience, changed = Patience(), set(changes)
    for step in sorted({*scores, *changed}):
        if step in scores and not patience.has_run_out(config):
            patience = patience.after({str(config.checkpoint.metric): scores[step]}, config)
        if step in changed:
            patience = patience._replace(stale=0)
    return patience
