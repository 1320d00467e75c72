"""An alias's rule: the part of a `promote` block that says who wins. No challenger brings its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from keepbest.config.schema import Promotion, Scoring
from keepbest.errors import InputError, KeepbestError
from keepbest.planning.jobs import Overrides, Use, UseOfAlias, checked_request, settings_of
from keepbest.results.promotion import Rule
from keepbest.store.aliases import Alias, AliasState
from keepbest.store.differences import differences, in_brief
from keepbest.store.names import key_of
from keepbest.store.runs import StoredCheckpoint

_RULE = ("split", "metric", "mode", "margin", "floors", "slices", "group_by", "decisions")


@dataclass(frozen=True)
class Terms:
    """How one decision is made."""

    block: dict[str, Any]  # The rule, as an alias records it.
    is_asked_for: bool  # A config or an override has set it, so it is recorded whoever wins.
    scoring: dict[str, Any]  # The overrides with which to evaluate both challenger and champion.
    note: str = ""

    @property
    def rule(self) -> Rule:
        given = Promotion(**self.block)
        floors = {metric: (floor.at_least, floor.at_most) for metric, floor in given.floors.items()}
        return Rule(str(given.metric), given.mode or "min", given.margin, floors, given.slices, given.decisions or None)


def terms_for(
    checkpoint: StoredCheckpoint,
    alias: Alias,
    seen: AliasState,
    config: str | None,
    overrides: Overrides,
    *,
    config_sets_rule: bool = True,
) -> Terms:
    source, origins = settings_of(checkpoint, config, "evaluate", "promote")
    own, overrides = _block_of(source), dict(overrides or {})
    is_given = bool(config) and config_sets_rule and source.get("promote") is not None
    standing = None if is_given else seen.rule or _rule_of_the_holder(alias, seen)
    # A rule without groups takes the challenger's, since leaving them out would promote by luck.
    brought = {key: own[key] for key in own if key not in _RULE or key == "group_by"}
    values = own if standing is None else brought | standing
    if values.get("metric") and isinstance(split := overrides.get("split"), str) and "metric" not in overrides:
        values["metric"] = f"{split}_{values['metric'].removeprefix(values.get('split', 'test') + '_')}"
    request, _ = checked_request(UseOfAlias, values, checkpoint, source, origins, overrides)
    block = _settled(request, source if config else {}, checkpoint)
    # In full, so that the champion's own config has no say in how it is scored.
    scoring = request.model_dump(mode="json", include={*Scoring.model_fields, "cluster", "show_examples", "group_by"})
    reported = Use(slices=(source.get("evaluate") or {}).get("slices", ())).slices
    guarded = Use(slices=(source.get("promote") or {}).get("slices", ())).slices
    scoring["slices"] = list(dict.fromkeys([*reported, *guarded, *request.slices]))
    scoring |= {key: value for key, value in overrides.items() if key.split(".")[0] in ("params", "as_of")}
    note = ""
    if standing and not config and source.get("promote") is not None:
        wanted = _settled(Promotion(**own), {}, checkpoint, fallback=standing)
        used = {key: brought[key] for key in _RULE if brought.get(key)} | standing
        if other := differences(used, wanted):
            note = (
                f"{alias} has its own rule, and the promote block of {checkpoint.run} is not used. To change it "
                f"({in_brief(other)}), give --config."
            )
    return Terms(block, is_given or any(key.split(".")[0] in _RULE for key in overrides), scoring, note)


def _block_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """`promote` laid over `evaluate`. Slices that are only reported guard nothing, and of splits the first counts."""
    values = {**(config.get("evaluate") or {}), "slices": (), **(config.get("promote") or {})}
    return values | ({"split": values["split"][0]} if isinstance(values.get("split"), list) else {})


def _rule_of_the_holder(alias: Alias, seen: AliasState) -> dict[str, Any] | None:
    """An alias that was forced, or that an earlier release made, has recorded none."""
    try:
        holder = alias.checkpoint_of(seen.current) if seen.current else None
        if holder is None or holder.run.start.config.get("promote") is None:
            return None
        return _settled(Promotion(**_block_of(holder.run.start.config)), {}, holder)
    except KeepbestError:  # Scoring the holder will say what is wrong with it.
        return None


def _settled(
    given: Promotion,
    config: Mapping[str, Any],
    checkpoint: StoredCheckpoint,
    fallback: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """With its metric spelled out, so that a later run's `checkpoint.metric` cannot change what the rule means."""
    block = given.model_dump(mode="json", include=set(_RULE), exclude_none=True)
    if given.metric is not None:
        return block
    run, own = checkpoint.run, config.get("checkpoint") or {}
    key, mode = (key_of(own["metric"], config), own["mode"]) if own.get("metric") else (run.watched, run.state.mode)
    if key:
        return block | {"metric": f"{given.split}_{key}", "mode": mode}
    if fallback is None:
        raise InputError(f"{checkpoint.run} has no metric to judge by. Give one: metric=test_loss mode=min.")
    return {**fallback, **block}
