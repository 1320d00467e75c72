"""The prediction flow."""

from typing import Any

from keepbest.config.values import TableFormat
from keepbest.tasks.evaluation import resolve_checkpoint
from keepbest.tasks.prediction import predict_on_ray
from keepbest.tracking.prefect.runtime import flow


@flow
def predict(
    ref: str,
    out: str,
    storage: str | None = None,
    overrides: dict[str, Any] | None = None,
    config: str | None = None,
    input: str | None = None,
    format: TableFormat = "parquet",
) -> dict[str, Any]:
    """Run the recipe's predict_step on Ray workers, and write every row once.

    Args:
        ref: Which checkpoint: digits@champion, digits@best, or a checkpoint's URI.
        out: A new folder or s3://bucket/prefix for the predictions. {as_of} in it is the job's date.
        storage: A folder or s3://bucket/prefix. Default: the config's, else KEEPBEST_STORAGE, else the home store.
        overrides: Such as {"split": "val", "workers": 2, "batch_size": 512}.
        config: A YAML config whose predict block to use, in place of the run's own.
        input: A Parquet, CSV or JSON Lines file or folder to predict on, in place of a split.
        format: What to write: parquet, csv or jsonl.
    """
    return predict_on_ray(resolve_checkpoint(ref, storage, config), out, input, config, overrides, format)
