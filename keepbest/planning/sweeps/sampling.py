"""The values of a sweep's next setting. They depend only on the seed, its number and the other trials."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    return _first_new(itertools.chain(_Sampler(design, seed).draws(setting, scored), _grid(design)), taken)


def foresee(design: Sweep, seed: int, known: Mapping[int, Values]) -> dict[int, Values]:
    """Those known, and what `propose` will give for every other setting that waits for no score. It takes one pass."""
    found, sampler, grid, taken = dict(known), _Sampler(design, seed), _grid(design), set[str]()
    for setting in range(min(design.settings, RANDOM_SETTINGS) if design.method == "tpe" else design.settings):
        if setting not in found:
            found[setting] = _first_new(itertools.chain(sampler.draws(setting), grid), taken)
        taken.add(_identity(found[setting]))
    return found


def _first_new(candidates: Iterable[Values], taken: set[str]) -> Values:
    last: Values = {}
    for last in candidates:
        if _identity(last) not in taken:
            break
    return last


def _identity(values: Values) -> str:
    return repr(sorted(values.items()))


def _grid(design: Sweep) -> Iterator[Values]:
    """Empty with a range."""
    points = itertools.product(*design.space.values()) if design.grid_size < math.inf else ()
    return (dict(zip(design.space, values, strict=True)) for values in points)


class _Sampler:
    """Each setting is drawn by a new Optuna sampler that is told the scores, so that there is no state to keep."""

    def __init__(self, design: Sweep, seed: int) -> None:
        self._design, self._seed = design, seed

    def draws(self, setting: int, scored: Sequence[tuple[Values, float]] = ()) -> Iterator[Values]:
        """Empty for a grid."""
        if self._design.method == "grid":
            return
        seed = int(checksum([f"{self._seed}/{setting}".encode()])[:8], 16)
        for params in itertools.islice(self._learnt(seed, scored) if scored else self._random(seed), _TRIES):
            yield {key: _plain(given, params[key]) for key, given in self._design.space.items()}

    def _random(self, seed: int) -> Iterator[Values]:
        """What a study would be given, without its copying and comparing every listed value for each draw."""
        import optuna

        sampler, (study, trial) = optuna.samplers.RandomSampler(seed), self._blank
        while True:
            yield {
                key: 0 if distribution.single() else sampler.sample_independent(study, trial, key, distribution)
                for key, distribution in self._distributions.items()
            }

    def _learnt(self, seed: int, scored: Sequence[tuple[Values, float]]) -> Iterator[Values]:
        import optuna

        with warnings.catch_warnings(action="ignore"):
            tpe = optuna.samplers.TPESampler(seed=seed, n_startup_trials=1, multivariate=True, constant_liar=False)
        study, distributions = _study(tpe), self._distributions
        positions = {  # By how they print, since 1, 1.0 and True are three values.
            key: {repr(value): position for position, value in enumerate(given)}
            for key, given in self._design.space.items()
            if isinstance(given, list)
        }
        worst = max((cost for _, cost in scored if cost < math.inf), default=0)
        for values, cost in scored:  # A failure counts as the worst, so that its surroundings are avoided.
            params = {key: positions[key][repr(one)] if key in positions else one for key, one in values.items()}
            value = cost if cost < math.inf else worst + abs(worst) + 1
            study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=value))
        while True:
            yield study.ask(distributions).params

    @functools.cached_property
    def _distributions(self) -> dict[str, Any]:
        from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

        def distribution(given: Any) -> Any:
            if isinstance(given, list):  # By position, since Optuna takes only plain values.
                return CategoricalDistribution(range(len(given)))
            is_whole = isinstance(given["low"], int) and isinstance(given["high"], int)
            return (IntDistribution if is_whole else FloatDistribution)(**given)

        return {key: distribution(given) for key, given in sorted(self._design.space.items())}

    @functools.cached_property
    def _blank(self) -> tuple[Any, Any]:
        """A study and a trial, which a random sampler asks for and does not read."""
        import optuna

        return _study(optuna.samplers.RandomSampler()), optuna.trial.create_trial(value=0)


def _study(sampler: Any) -> Any:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        study = optuna.create_study(sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    return study


def _plain(given: Any, drawn: Any) -> Any:
    """Four digits, so that what is shown can be typed again."""
    if isinstance(given, list):
        return given[drawn]
    if isinstance(drawn, int):
        return drawn
    rounded = float(f"{drawn:.4g}")
    is_fine = given["low"] <= rounded <= given["high"] and abs(rounded - drawn) < (given["high"] - given["low"]) / 1000
    return rounded if is_fine else drawn
