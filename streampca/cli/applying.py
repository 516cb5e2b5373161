"""The commands that apply a model: transform, inverse and outliers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from streampca.cli import values
from streampca.cli.options import ReadingOptions, ResourceOptions
from streampca.engine.apply import export
from streampca.engine.execute.run import Run
from streampca.engine.fitted import Fitted
from streampca.errors import ModelError
from streampca.model.model import Model
from streampca.model.operations import lasting_steps
from streampca.settings import Resources
from streampca.sources.files import find_files
from streampca.sources.opening import open_files
from streampca.storage.locations import Location
from streampca.storage.publish import Target

log = logging.getLogger("streampca")


def solved_file(location: Location) -> Fitted:
    fitted = Fitted.load(location)
    if fitted.model is None:
        raise ModelError(
            f"{location}: this is a part, whose sums are not solved. Make a model of it, and of "
            "any other parts, with: streampca merge PART... -o MODEL"
        )
    return fitted


def solved_model(location: Location, k: str | None, resources: Resources) -> Model:
    fitted = solved_file(location)
    if k is None:
        return fitted.solved(None, resources)
    return fitted.with_rank(rank := values.rank_of(k), resources).solved(rank, resources)


@dataclass(frozen=True)
class ApplyCommand:
    model: str
    inputs: Sequence[str]
    output: str
    read: ReadingOptions
    resources: ResourceOptions
    k: str | None
    dtype: str | None
    shard: str | None
    overwrite: bool
    dry_run: bool

    def write(self, name: str, missing: str | None = None) -> dict[str, Any]:
        """Write the "scores", the "data" or the "outliers"."""
        run, given = Run(values.resources_of(self.resources)), values.reading_of(self.read)
        home, out = (Location.of(path, given.storage_options) for path in (self.model, self.output))
        model = solved_model(home, self.k, run.resources).treating_gaps(missing)
        reading = export.reading_for(name, model, given)
        source = open_files(find_files(self.inputs, reading, unless_named=home), reading)
        # A shard must keep clear of the other shards' inputs too.
        target = Target(out, self.overwrite, [home, *source.locations])
        source = source.shard(*values.shard_of(self.shard)) if self.shard else source
        made_by = export.provenance(source.first.attrs, source.first.name).get("model_id")
        if name == "data" and made_by == model.id:
            width = export.scores_feed(source).width  # transform -k may have asked for more.
            model = solved_model(home, str(width), run.resources) if width > model.count else model
        projection = export.projection_of(name, source, model, self.dtype)
        if self.dry_run:
            return projection.summary(run.resources)
        if name == "data" and (message := lasting_steps(model)):
            log.warning(message)
        summary = export.export(run, name, projection, model, target)
        return summary | {"n_components": model.count, "columns_set_aside": source.set_aside}
