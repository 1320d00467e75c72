"""An interval for each score. The workers share the bootstrap of whole-split metrics."""

from keepbest.distributed.peers import Peers
from keepbest.evaluation import whole_split
from keepbest.evaluation.scoring import Scores
from keepbest.results.intervals import mean_interval, percentile_interval, resample, resample_count
from keepbest.store.evaluations import Interval

_SLICE_RESAMPLES = 200


def estimate(
    scores: Scores, split: str, peers: Peers, *, is_slice: bool = False
) -> tuple[dict[str, Interval | None], dict[str, list[float]]]:
    """The intervals by metric, and the bootstrap values behind those that have no closed form."""
    intervals: dict[str, Interval | None] = dict.fromkeys(scores.metrics)
    for (key, role), values in scores.columns.items():
        if role == "value":
            intervals[f"{split}_{key}"] = mean_interval(values, scores.columns.get((key, "count")))
    resamples = {}
    size, count = scores.examples, _SLICE_RESAMPLES if is_slice else resample_count(scores.examples)
    compute = whole_split.if_defined if is_slice else whole_split.from_inputs
    for key, metric in scores.objects.items():
        if size > 1 and (inputs := scores.inputs(key)):
            numbers = range(peers.rank, count, peers.size)
            shares = peers.gather([compute(key, metric, inputs, resample(size, n)) for n in numbers])
            resamples[f"{split}_{key}"] = [shares[n % peers.size][n // peers.size] for n in range(count)]
            intervals[f"{split}_{key}"] = percentile_interval(resamples[f"{split}_{key}"])
    return intervals, resamples
