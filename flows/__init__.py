"""The Prefect flows. Import them from here: `from keepbest.flows import train, evaluate`."""

from keepbest.tracking.servers.addresses import keep_libraries_quiet

keep_libraries_quiet()  # Before Prefect is imported.

from keepbest.flows.evaluation import compare, evaluate  # noqa: E402
from keepbest.flows.nightly import backfill, monitor, retrain  # noqa: E402
from keepbest.flows.prediction import predict  # noqa: E402
from keepbest.flows.promotion import promote  # noqa: E402
from keepbest.flows.searching import average, sweep  # noqa: E402
from keepbest.flows.training import train  # noqa: E402
from keepbest.flows.upkeep import gc  # noqa: E402

__all__ = [
    "average",
    "backfill",
    "compare",
    "evaluate",
    "gc",
    "monitor",
    "predict",
    "promote",
    "retrain",
    "sweep",
    "train",
]
