"""The Prefect flows. Import them from here: `from keepbest.flows import train, evaluate`."""

from keepbest.tracking.services import keep_libraries_quiet

keep_libraries_quiet()  # Before Prefect is imported.

from keepbest.flows.evaluation import evaluate  # noqa: E402
from keepbest.flows.training import train  # noqa: E402

__all__ = ["evaluate", "train"]
