"""How busy this machine is. The readings have the names that MLflow gives its own."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import psutil
import pynvml

CPU = "cpu_utilization_percentage"
_SECONDS_TO_END = 2


def seconds_between(elapsed: float) -> float:
    """Readings come often at first, so that a short run has a curve too."""
    return min(max(elapsed / 10, 1), 10)


class Reading(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


class Sensors(threading.Thread):
    """A thread of its own, since a driver may be slow to answer. NVML asks the driver, and queues nothing on a GPU."""

    def __init__(self, step: Callable[[], int]) -> None:
        super().__init__(name="keepbest-sensors", daemon=True)
        self._step, self._done = step, threading.Event()
        self._readings: deque[Reading] = deque()

    def run(self) -> None:
        started, is_last = time.monotonic(), False
        psutil.cpu_percent()  # Each call covers the time since this thread's last one.
        with _gpus() as gpus:
            while not is_last:
                is_last = self._done.wait(seconds_between(time.monotonic() - started))
                memory = psutil.virtual_memory()
                values = {
                    CPU: psutil.cpu_percent(),
                    "system_memory_usage_megabytes": (memory.total - memory.available) / 1e6,
                    "system_memory_usage_percentage": memory.percent,
                }
                for number, gpu in gpus.items():
                    values |= {f"gpu_{number}_{name}": value for name, value in _read(gpu).items()}
                self._readings.append(Reading(self._step(), time.time(), values))

    def take(self) -> list[Reading]:
        return [self._readings.popleft() for _ in range(len(self._readings))]

    def close(self) -> None:
        """There is one more reading after this."""
        self._done.set()
        if self.is_alive():
            self.join(_SECONDS_TO_END)


@contextlib.contextmanager
def _gpus() -> Iterator[dict[int, Any]]:
    """By the numbers that nvidia-smi shows. There are none without NVIDIA's driver, or beyond this account's reach."""
    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        found = {}
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
            for number in range(pynvml.nvmlDeviceGetCount()):
                with contextlib.suppress(pynvml.NVMLError):
                    found[number] = pynvml.nvmlDeviceGetHandleByIndex(number)
        yield found


def _read(gpu: Any) -> dict[str, float]:
    """Not every GPU tells everything: one that is partitioned has no utilization."""
    values: dict[str, float] = {}
    with contextlib.suppress(pynvml.NVMLError):
        values["utilization_percentage"] = pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
        values["memory_usage_megabytes"] = memory.used / 1e6
        values["memory_usage_percentage"] = 100 * memory.used / max(memory.total, 1)
    with contextlib.suppress(pynvml.NVMLError):
        values["power_usage_watts"] = pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000
    return values
