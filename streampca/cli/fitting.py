"""The commands that write a model: fit, update and merge."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from streampca.cli import values
from streampca.cli.options import ReadingOptions, ResourceOptions, StatisticsOptions
from streampca.engine import conductor
from streampca.engine.apply import export, uses
from streampca.engine.execute.checkpoint import Checkpoint, place_beside
from streampca.engine.execute.run import Run
from streampca.engine.fit.planned import PlannedFit
from streampca.engine.fitted import Fitted
from streampca.engine.gap_rule import with_gap_rule
from streampca.errors import BudgetError, InputError, ModelError, OutputError, SettingsError
from streampca.model import archive
from streampca.model.containment import holds_all_rows
from streampca.model.recipe import disagreement
from streampca.model.sums import UnsolvedError
from streampca.settings import Rank, Settings
from streampca.sources.files import find_files
from streampca.sources.input import Reading
from streampca.sources.opening import open_files
from streampca.sources.source import Source
from streampca.storage.locations import Location, retrying
from streampca.storage.publish import Target, locked
from streampca.writers import writer_for

Summary = dict[str, Any]


@dataclass(frozen=True)
class ModelCommand:
    """What the three commands have in common."""

    model: Location
    #: The text of -k, if it was given.
    k: str | None
    statistics: StatisticsOptions
    reading: Reading
    run: Run
    dry_run: bool
    option_files: list[Location]

    @classmethod
    def of(
        cls,
        model: str,
        k: str | None,
        statistics: StatisticsOptions,
        read: ReadingOptions,
        resources: ResourceOptions,
        interval: float = 60,
        dry_run: bool = False,
    ) -> "ModelCommand":
        if not interval >= 0:
            raise SettingsError(f"--checkpoint-every is {interval}. Use 0 or more seconds.")
        reading = values.reading_of(read, statistics)
        location = Location.of(model, reading.storage_options)
        checkpoint = Checkpoint(place_beside(location), interval)
        run = Run(values.resources_of(resources), checkpoint)
        option_files = values.option_files(statistics, read, resources)
        return cls(location, k, statistics, reading, run, dry_run, option_files)

    def target(self, overwrite: bool, inputs: Sequence[Location] = ()) -> Target:
        return Target(self.model, overwrite, [*inputs, *self.option_files])

    def rank(self, default: Rank = Settings.n_components) -> Rank:
        return default if self.k is None else values.rank_of(self.k)

    def settings(self, source: Source) -> Settings:
        return Settings(self.rank(), **values.settings_of(self.statistics, source.features))

    def data_files(self, inputs: Sequence[str]) -> list[Location]:
        """A glob may match the model and its checkpoint, which often lie beside the data."""
        files = find_files(inputs, self.reading, self.model if _is_model(self.model) else None)
        checkpoint = self.run.checkpoint.location
        return [file for file in files if not checkpoint or file.identity != checkpoint.identity]

    @contextmanager
    def writing(self, target: Target) -> Iterator[None]:
        """Be the model's only writer, and keep the checkpoint if it can help."""
        target.check()
        with locked(self.model):
            target.check()
            with self.run.checkpoint.kept_on_failure():
                yield

    def finish(self, fitted: Fitted) -> Summary:
        return fitted.summary() | {"model": str(self.model)} | self.run.summary()


def _is_model(location: Location) -> bool:
    with suppress(InputError):
        is_file = retrying(location, lambda: location.exists() and not location.is_folder())
        return is_file and archive.is_model(location)
    return False


def _sums_kept(error: UnsolvedError, fitted: Fitted, target: Target) -> BudgetError:
    fitted.save(target)
    name = target.location
    return BudgetError(f"{error} They are in {name}: solve them with 'merge {name} -o MODEL -k K'.")


def fit(
    command: ModelCommand,
    inputs: Sequence[str],
    scores: str | None,
    partial: bool,
    shard: str | None,
    overwrite: bool,
) -> Summary:
    run, share = command.run, values.shard_of(shard) if shard else None
    as_part, weights = partial or bool(share), command.statistics.sample_weight
    command.rank()
    if scores and as_part:
        raise SettingsError("A part has no scores. Run merge, and then transform.")
    files = command.data_files(inputs)
    if not command.dry_run:
        command.target(overwrite or bool(scores), files).check()
    source = open_files(files, replace(command.reading, alone=not as_part))
    planned = conductor.plan(
        source, command.settings(source), run.resources, weights, as_part, share
    )
    if command.dry_run:
        return planned.summary()
    target = command.target(overwrite, source.locations)
    if not scores:
        return command.finish(_fit_and_save(command, planned, target, as_part))

    location = Location.of(scores, command.reading.storage_options)
    scores_target = Target(location, overwrite, [*files, *target.protected, command.model])
    writer_for(location)
    scores_target.check()
    fitted = _left_by_earlier_run(planned, target) or _fit_and_save(command, planned, target, False)
    summary, model = command.finish(fitted), fitted.solved(None, run.resources)
    del fitted
    written = export.export(Run(run.resources), uses.SCORES, source, model, scores_target)
    return summary | {"scores": written, "seconds": run.summary()["seconds"]}


def _fit_and_save(
    command: ModelCommand, planned: PlannedFit, target: Target, as_part: bool
) -> Fitted:
    with command.writing(target):
        try:
            fitted = conductor.fit(command.run, planned, as_part)
        except UnsolvedError as error:
            raise _sums_kept(error, Fitted.of(error.sums), target) from None
        fitted.save(target)
    return fitted


def _left_by_earlier_run(planned: PlannedFit, target: Target) -> Fitted | None:
    """The model of this same command, if that was stopped while it wrote the scores."""
    if target.overwrite or not _is_model(target.location):
        return None
    fitted = Fitted.load(target.location)
    return fitted if conductor.is_result_of(fitted, planned) else None


def update(command: ModelCommand, inputs: Sequence[str], trust_appends: bool) -> Summary:
    if command.model.is_remote:
        raise OutputError(
            f"{command.model}: update must lock its model, so that must be a local file. "
            "Update a local copy, and upload it."
        )
    command.rank()
    target, run = command.target(overwrite=True), command.run
    weights = command.statistics.sample_weight
    with nullcontext() if command.dry_run else command.writing(target):
        fitted, source = _model_and_new_files(command, command.data_files(inputs))
        target = replace(target, overwrite=fitted.file is not None)
        if command.dry_run and source:
            return conductor.plan_extension(run, fitted, source, weights).summary()
        if command.dry_run:
            return command.finish(fitted)
        if source:
            fitted = conductor.settled(fitted)
            fitted = conductor.extend(run, fitted, source, weights, trust_appends, owned=True)
        rank = command.rank(fitted.recipe.settings.n_components)
        try:
            fitted = conductor.solve_as_update(run, fitted, rank, command.k is None)
        except UnsolvedError as error:
            if fitted.model:  # The old model is worth more than the new sums.
                raise BudgetError(error.finding) from None
            raise _sums_kept(error, fitted, target) from None
        if fitted.is_changed:
            fitted.save(target)
    return {"shift": []} | command.finish(fitted)


def _model_and_new_files(
    command: ModelCommand, files: list[Location]
) -> tuple[Fitted, Source | None]:
    weight_key = command.statistics.sample_weight
    if not command.model.exists():
        source = open_files(files, command.reading)
        return conductor.empty(source, command.settings(source), weight_key), source
    fitted = with_gap_rule(Fitted.load(command.model), command.statistics.missing)
    recipe = fitted.recipe
    recipe.check_settings(values.settings_of(command.statistics, recipe.features), "this command")
    if weight_key not in (None, recipe.weight_key):
        raise disagreement("sample_weight", recipe.weight_key, weight_key, "this command")
    return fitted, conductor.unseen(command.run, fitted, files, command.reading)


def merge(
    command: ModelCommand, patterns: Sequence[str], partial: bool, overwrite: bool
) -> Summary:
    files = command.data_files(patterns)
    target = command.target(overwrite, files)
    target.check()
    if len({file.identity for file in files}) < len(files):
        raise ModelError("The parts overlap: one file is named twice. Give each part once.")
    whole = conductor.merge(command.run, map(Fitted.load, files), list(map(str, files)))
    if _is_model(command.model) and _is_matched(command, patterns):
        target = _replacing_total(target, whole)
    if not partial:
        try:
            whole.solved(command.rank(whole.recipe.settings.n_components), command.run.resources)
        except UnsolvedError as error:
            raise BudgetError(error.finding) from None
    whole.save(target)
    return command.finish(whole) | {"parts": len(files)}


def _is_matched(command: ModelCommand, patterns: Sequence[str]) -> bool:
    return command.model.identity in {one.identity for one in find_files(patterns, command.reading)}


def _replacing_total(target: Target, whole: Fitted) -> Target:
    """The glob passed over the output. That is right only if the parts hold all its rows."""
    total = Fitted.load(target.location)
    if not holds_all_rows(whole.sums(), total.sums()):
        raise OutputError(
            f"{target.location}: the pattern matches this output, which holds rows that the parts "
            "do not, as far as can be told. To keep them, merge it and the new parts to another "
            "path. To drop them, delete it first."
        )
    return replace(target, stamp=total.stamps[target.location.identity])
