"""The commands that write a model: fit, update and merge."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from streampca.cli import values
from streampca.cli.options import Means, Read, Statistics
from streampca.engine import export
from streampca.engine.fit import Fit
from streampca.engine.fitted import Fitted, merged
from streampca.engine.journal import Journal
from streampca.engine.run import Run
from streampca.errors import BudgetError, ModelError, OutputError, SettingsError
from streampca.locations import Location
from streampca.publish import Target, locked
from streampca.recipe import disagreement
from streampca.settings import Rank, Settings
from streampca.sources.files import find_files
from streampca.sources.input import Reading
from streampca.sources.opening import open_files
from streampca.sources.source import Source
from streampca.state import UnsolvedError
from streampca.writers import writer_for

Summary = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """What the three commands have in common."""

    model: Location
    #: The text of -k, if it was given.
    k: str | None
    statistics: Statistics
    reading: Reading
    run: Run
    dry_run: bool

    @classmethod
    def of(
        cls,
        model: str,
        k: str | None,
        statistics: Statistics,
        read: Read,
        means: Means,
        interval: float = 60,
        dry_run: bool = False,
    ) -> "Job":
        if not interval >= 0:
            raise SettingsError(f"--checkpoint-every is {interval}. Use 0 or more seconds.")
        reading = values.reading_of(read, statistics)
        location = Location.of(model, reading.storage_options)
        journal = Journal(_checkpoint_of(location), interval)
        return cls(
            location, k, statistics, reading, Run(values.resources_of(means), journal), dry_run
        )

    def rank(self, default: Rank = Settings.n_components) -> Rank:
        return default if self.k is None else values.rank_of(self.k)

    def settings(self, source: Source) -> Settings:
        return Settings(self.rank(), **values.settings_of(self.statistics, source.features))

    def data_files(self, inputs: Sequence[str]) -> list[Location]:
        """A glob may match the model and its checkpoint, which often lie beside the data."""
        files = find_files(inputs, self.reading, unless_named=self.model)
        return [file for file in files if file.identity != f"{self.model.identity}.checkpoint"]

    @contextmanager
    def writing(self, target: Target) -> Iterator[None]:
        """Be the model's only writer, and keep the checkpoint if it can help."""
        target.check()
        with nullcontext() if self.model.is_remote else locked(self.model):
            target.check()
            with self.run.journal.kept_on_failure():
                yield

    def finish(self, fitted: Fitted) -> Summary:
        return fitted.summary() | {"model": str(self.model)} | self.run.summary()


def _checkpoint_of(model: Location) -> Location:
    return Location(f"{model.path}.checkpoint", f"{model}.checkpoint", model.storage_options)


def _sums_kept(error: UnsolvedError, fitted: Fitted, target: Target) -> BudgetError:
    fitted.save(target)
    name = target.location
    return BudgetError(f"{error} They are in {name}: solve them with 'merge {name} -o MODEL -k K'.")


def fit(
    job: Job,
    inputs: Sequence[str],
    scores: str | None,
    partial: bool,
    shard: str | None,
    overwrite: bool,
) -> Summary:
    part, run = values.shard_of(shard) if shard else None, job.run
    job.rank()
    if scores and (partial or part):
        raise SettingsError("A part has no scores. Run merge, and then transform.")
    source = open_files(job.data_files(inputs), replace(job.reading, alone=not (partial or part)))
    weights, protected = job.statistics.sample_weight, list(export.protected_by(source))
    planned = Fit.of(source, job.settings(source), run.resources, weights, partial, part)
    if job.dry_run:
        return planned.summary()
    target, scores_target = Target(job.model, overwrite, protected), None
    if scores:
        location = Location.of(scores, job.reading.storage_options)
        scores_target = Target(location, overwrite, [*protected, job.model])
        writer_for(location)
        scores_target.check()
    with job.writing(target):
        try:
            fitted = Fitted.of(
                *((planned.sums(run), None) if partial or part else planned.solved(run))
            )
        except UnsolvedError as error:
            raise _sums_kept(error, Fitted.of(error.state, None), target) from None
        fitted.save(target)
    summary = job.finish(fitted)
    if scores_target and (model := fitted.model):
        del fitted
        projection = export.projection_of("scores", source, model)
        written = export.export(Run(run.resources), "scores", projection, model, scores_target)
        summary |= {"scores": written, "seconds": run.summary()["seconds"]}
    return summary


def update(job: Job, inputs: Sequence[str], trust_appends: bool) -> Summary:
    if job.model.is_remote:
        raise OutputError(
            f"{job.model}: update must lock its model, so that must be a local file. "
            "Update a local copy, and upload it."
        )
    job.rank()
    target, run = Target(job.model, overwrite=True), job.run
    with nullcontext() if job.dry_run else job.writing(target):
        fitted, source = _model_and_new_files(job, job.data_files(inputs))
        weights = job.statistics.sample_weight
        if job.dry_run:
            return fitted.plan(run, source, weights)
        if source:
            fitted.add(run, source, weights, trust_appends, owned=True)
        rank = job.rank(fitted.recipe.settings.n_components)
        try:
            fitted.update(rank, run.resources, keep_count=job.k is None)
        except UnsolvedError as error:
            if fitted.model:  # The old model is worth more than the new sums.
                raise BudgetError(error.finding) from None
            raise _sums_kept(error, fitted, target) from None
        if fitted.is_changed:
            fitted.save(target)
    return job.finish(fitted)


def _model_and_new_files(job: Job, files: list[Location]) -> tuple[Fitted, Source | None]:
    weight_key = job.statistics.sample_weight
    if not job.model.exists():
        source = open_files(files, job.reading)
        return Fitted.empty(source, job.settings(source), weight_key), source
    fitted = Fitted.load(job.model)
    recipe = fitted.recipe
    recipe.check_settings(values.settings_of(job.statistics, recipe.features), "this command")
    if weight_key not in (None, recipe.weight_key):
        raise disagreement("sample_weight", recipe.weight_key, weight_key, "this command")
    return fitted, fitted.unseen(job.run, files, job.reading)


def merge(job: Job, patterns: Sequence[str], partial: bool, overwrite: bool) -> Summary:
    files = find_files(patterns, job.reading, unless_named=job.model)
    target = Target(job.model, overwrite, files)
    target.check()
    if len({file.identity for file in files}) < len(files):
        raise ModelError("The parts overlap: one file is named twice. Give each part once.")
    whole = merged(job.run, map(Fitted.load, files), list(map(str, files)))
    rank = job.rank(whole.recipe.settings.n_components)
    if not partial:
        try:
            whole.solved(rank, job.run.resources)
        except UnsolvedError as error:
            raise BudgetError(error.finding) from None
    whole.save(target)
    return job.finish(whole) | {"parts": len(files)}
