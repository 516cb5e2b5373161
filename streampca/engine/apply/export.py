"""Streaming a model's results to a file."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from streampca.arrays import Array, split_range
from streampca.engine.apply.application import Application
from streampca.engine.apply.spool import spooled
from streampca.engine.apply.uses import Use
from streampca.engine.execute.feed import Feed
from streampca.engine.execute.run import Run
from streampca.model.model import Model
from streampca.model.operations import Copy, Totals
from streampca.sources.source import Source
from streampca.storage.publish import Target, publishing, write_errors
from streampca.writers import Output, writer_for
from streampca.writers.base import LABEL_ROWS

log = logging.getLogger("streampca")


def export(
    run: Run, use: Use, source: Source, model: Model, target: Target, dtype: Any = None
) -> dict[str, Any]:
    """Write the results of a source's rows, and return the summary of the run."""
    application = use.application(source, model, dtype)
    return _write(run, application, use.output(application, model), target)


def export_batches(
    run: Run,
    use: Use,
    batches: Iterable[tuple[Application, Array, Totals]],
    model: Model,
    target: Target,
) -> dict[str, Any]:
    """A stream's length is known only at its end, so its results wait in a temporary file."""
    writer_for(target.location)
    target.check()
    findings: dict[str, Any] = {}
    protected = list(target.protected)

    def results() -> Iterator[tuple[Source, Array]]:
        totals: Totals = 0
        for application, block, own in batches:
            totals = totals + own
            protected.extend(
                one for one in application.feed.source.locations if one not in protected
            )
            findings.update(application.operation.findings(totals))
            yield application.feed.source, block

    folder = None if target.location.is_remote else Path(target.location.path).parent
    with (
        write_errors(target.location),
        tempfile.TemporaryDirectory(prefix=".streampca-", dir=folder) as spool,
    ):
        source = spooled(results(), model.recipe.selected_names, Path(spool))
        copying = Application(Feed(source, source.features), Copy(source.shape[1]), source.dtype)
        target = replace(target, protected=protected)
        local = Run(replace(run.resources, scheduler="threads"))
        return _write(local, copying, use.output(copying, model), target) | findings


def _write(run: Run, application: Application, output: Output, target: Target) -> dict[str, Any]:
    source = application.feed.source
    target = replace(target, protected=[*target.protected, *source.locations])
    writer_type = writer_for(target.location)
    target.check()
    cuts = application.plan(run.resources)[0]
    log.info("Reading %s", source.describe())
    output = replace(output, task_rows=cuts.end(0, cuts.task_rows) if cuts.count else 1)
    with publishing(target) as draft, writer_type(draft, output) as writer:
        totals = application.write(run, writer)
        for rows in split_range(range(source.shape[0]), LABEL_ROWS):
            writer.write_labels(rows)
    read = source.stored_bytes
    written = int(np.prod(output.layout.shape)) * output.dtype.itemsize
    return {
        "output": str(target.location),
        "shape": list(output.layout.shape),
        "dtype": output.dtype.name,
        "n_samples": source.shape[0],
        "model_id": output.model.id,
        "bytes_read": int(read),
        "bytes_written": written,
        "size_ratio": written / read if read else 0.0,
        **run.summary(),
        **application.operation.findings(totals),
    }
