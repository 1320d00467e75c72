"""Writes a Parquet file of made-up rows for each day: `python drifting_days.py days 2026-03-01 2026-03-05`.

The boundary between the two labels turns by four degrees a day, so a model that is left alone grows worse.
"""

import argparse
from datetime import date

import fsspec
import numpy as np
import pandas as pd


def rows_of(day: date, count: int = 1000, turn: float = 0) -> pd.DataFrame:
    """A day's rows are always the same. `turn` is in degrees, and comes on top of the drift."""
    generator = np.random.default_rng(day.toordinal())
    x, angle = generator.normal(size=(count, 8)), np.radians(4 * day.toordinal() + turn)
    label = x[:, 0] * np.cos(angle) + x[:, 1] * np.sin(angle) + generator.normal(scale=0.2, size=count) > 0
    features = {f"x{number}": column for number, column in enumerate(x.T)}
    return pd.DataFrame({"id": [f"{day}-{row}" for row in range(count)], **features, "label": label.astype(int)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a folder or s3://bucket/prefix")
    parser.add_argument("first", type=date.fromisoformat, help="the first day")
    parser.add_argument("last", type=date.fromisoformat, nargs="?", help="the last day, if there are several")
    parser.add_argument("--turn", type=float, default=0, help="degrees by which the boundary has suddenly turned")
    given = parser.parse_args()
    for day in pd.date_range(given.first, given.last or given.first).date:
        with fsspec.open(f"{given.folder}/{day}.parquet", "wb") as file:
            rows_of(day, turn=given.turn).to_parquet(file)


if __name__ == "__main__":
    main()
