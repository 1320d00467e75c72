"""Per-example results in memory."""

import numpy as np

# By (key, role): "value" and "count" make a mean, "note" is shown, and "input0"... feed a whole-split metric.
Columns = dict[tuple[str, str], np.ndarray]

ID = ("", "id")  # What people call an example: its own id, or its position in the split.
KEY = ("", "key")  # What pairs it across evaluations: a hash of its id, or of its content.
