"""The commands that apply a model: transform, inverse and outliers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from streampca.cli import values
from streampca.cli.options import ReadingOptions, ResourceOptions
from streampca.engine.apply import export
from streampca.engine.apply.uses import Use
from streampca.engine.execute.run import Run
from streampca.engine.fitted import Fitted
from streampca.errors import ModelError
from streampca.model.model import Model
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

    def write(self, use: Use, missing: str | None = None) -> dict[str, Any]:
        run, given = Run(values.resources_of(self.resources)), values.reading_of(self.read)
        home, out = (Location.of(path, given.storage_options) for path in (self.model, self.output))
        model = solved_model(home, self.k, run.resources).treating_gaps(missing)
        reading = use.reading(model, given)
        source = open_files(find_files(self.inputs, reading, unless_named=home), reading)
        # A shard must keep clear of the other shards' inputs too.
        option_files = values.option_files(self.read, self.resources)
        target = Target(out, self.overwrite, [home, *source.locations, *option_files])
        source = source.shard(*values.shard_of(self.shard)) if self.shard else source
        if (count := use.components_needed(source, model)) > model.count:
            model = solved_model(home, str(count), run.resources)
        if self.dry_run:
            return use.application(source, model, self.dtype).dry_run(run.resources)
        if message := use.caveat(model):
            log.warning(message)
        summary = export.export(run, use, source, model, target, self.dtype)
        return summary | {"n_components": model.count, "columns_set_aside": source.set_aside}
