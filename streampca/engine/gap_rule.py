"""Changing `missing` on a model. Until it meets a gap, every rule gives the same sums."""

from dataclasses import replace

from streampca.engine.extend.batches import Pending
from streampca.engine.fitted import Fitted
from streampca.errors import SettingsError


def with_gap_rule(fitted: Fitted, missing: str | None) -> Fitted:
    """As if it had been fitted with this rule. None keeps its own."""
    own = fitted.recipe.settings.missing
    if missing is None or missing == own:
        return fitted
    recipe = replace(fitted.recipe, settings=replace(fitted.recipe.settings, missing=missing))
    sums = fitted.sums()
    if sums.moments.gaps or sums.moments.incomplete_rows:
        raise SettingsError(
            f"The model has already met gaps with missing={own!r}, so that cannot change to "
            f"{missing!r}. Keep missing={own!r}, or fit a new model."
        )
    return replace(
        fitted,
        recipe=recipe,
        model=fitted.model and fitted.model.treating_gaps(missing),
        pending=Pending(replace(sums, recipe=recipe)),
        is_changed=True,
    )
