"""The values of a sweep's next setting. They depend only on the seed, its number and the other trials."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from keepbest.config.sweep import Sweep
from keepbest.store.documents import checksum

RANDOM_SETTINGS = 8  # With which TPE begins.
_TRIES = 50

Values = dict[str, Any]


def propose(design: Sweep, seed: int, setting: int, known: Mapping[int, tuple[Values, float | None]]) -> Values:
    """`known` has the values of other settings, with the cost of those that have one. None is proposed twice."""
    learns = design.method == "tpe" and setting >= RANDOM_SETTINGS
    # Later settings are passed over where they can be, since whether they are known depends on timing.
    taken = {_identity(values) for number, (values, _) in known.items() if number < setting or learns}
    scored = [(values, cost) for _, (values, cost) in sorted(known.items()) if learns and cost is not None]
    return _first_new(design, f"{seed}/{setting}", scored, _grid(design), taken)


def foresee(design: Sweep, seed: int, known: Mapping[int, Values]) -> dict[int, Values]:
    """Those known, and what `propose` will give for every other setting that waits for no score. It takes one pass."""
    found, grid, taken = dict(known), _grid(design), set[str]()
    for setting in range(min(design.settings, RANDOM_SETTINGS) if design.method == "tpe" else design.settings):
        if setting not in found:
            found[setting] = _first_new(design, f"{seed}/{setting}", (), grid, taken)
        taken.add(_identity(found[setting]))
    return found


def _first_new(
    design: Sweep, name: str, scored: Sequence[tuple[Values, float]], grid: Iterator[Values], taken: set[str]
) -> Values:
    last: Values = {}
    for last in itertools.chain(() if design.method == "grid" else _draws(design, name, scored), grid):
        if _identity(last) not in taken:
            break
    return last


def _identity(values: Values) -> str:
    return repr(sorted(values.items()))


def _grid(design: Sweep) -> Iterator[Values]:
    """Empty with a range."""
    points = itertools.product(*design.space.values()) if design.grid_size < math.inf else ()
    return (dict(zip(design.space, values, strict=True)) for values in points)


def _draws(design: Sweep, name: str, scored: Sequence[tuple[Values, float]]) -> Iterator[Values]:
    """From a new Optuna study that is told the scores, so that there is no sampler's state to keep."""
    import optuna

    def distribution(given: Any) -> optuna.distributions.BaseDistribution:
        if isinstance(given, list):  # By position, since Optuna takes only plain values.
            return optuna.distributions.CategoricalDistribution(range(len(given)))
        is_whole = isinstance(given["low"], int) and isinstance(given["high"], int)
        return (optuna.distributions.IntDistribution if is_whole else optuna.distributions.FloatDistribution)(**given)

    space, seed = design.space, int(checksum([name.encode()])[:8], 16)
    distributions = {key: distribution(given) for key, given in sorted(space.items())}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        tpe = optuna.samplers.TPESampler(seed=seed, n_startup_trials=1, multivariate=True, constant_liar=False)
        study = optuna.create_study(sampler=tpe if scored else optuna.samplers.RandomSampler(seed))
    optuna.logging.set_verbosity(verbosity)
    worst = max((cost for _, cost in scored if cost < math.inf), default=0)
    for values, cost in scored:  # A failure counts as the worst, so that its surroundings are avoided.
        params = {
            key: _position(space[key], value) if isinstance(space[key], list) else value
            for key, value in values.items()
        }
        value = cost if cost < math.inf else worst + abs(worst) + 1
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=value))
    for _ in range(_TRIES):
        params = study.ask(distributions).params
        yield {key: _plain(given, params[key]) for key, given in space.items()}


def _position(values: list[Any], value: Any) -> int:
    return [repr(one) for one in values].index(repr(value))  # 1, 1.0 and True are three values.


def _plain(given: Any, drawn: Any) -> Any:
    """Four digits, so that what is shown can be typed again."""
    if isinstance(given, list):
        return given[drawn]
    if isinstance(drawn, int):
        return drawn
    rounded = float(f"{drawn:.4g}")
    is_fine = given["low"] <= rounded <= given["high"] and abs(rounded - drawn) < (given["high"] - given["low"]) / 1000
    return rounded if is_fine else drawn
