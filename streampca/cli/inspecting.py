"""The commands that show a file: info and report."""

from dataclasses import replace
from typing import Any

from streampca.cli import values
from streampca.cli.options import ReadingOptions, ResourceOptions
from streampca.engine.execute.run import Run
from streampca.engine.fitted import Fitted
from streampca.errors import InputError, SettingsError
from streampca.model import archive
from streampca.sources.files import arrays_in, find_files
from streampca.sources.input import Reading
from streampca.sources.opening import open_files
from streampca.storage.locations import Location
from streampca.storage.publish import Target


def info(path: str, read: ReadingOptions) -> dict[str, Any]:
    reading = values.reading_of(read)
    files = find_files(path, reading)
    if len(files) == 1 and archive.is_model(files[0]):
        return _of_model(files[0])
    return _of_data(files, replace(reading, alone=True))


def _of_model(location: Location) -> dict[str, Any]:
    fitted = Fitted.load(location)
    inputs = [{"input": str(entry), "rows": entry.counted} for entry in fitted.ledger().entries]
    settings = fitted.recipe.settings.as_dict() | {"sample_weight": fitted.recipe.weight_key}
    return fitted.summary() | {"model": str(location), "settings": settings, "inputs": inputs}


def _of_data(files: list[Location], reading: Reading) -> dict[str, Any]:
    kind, arrays = arrays_in(files[0])
    found = {"path": str(files[0]), "files": len(files), "format": kind, "arrays": arrays}
    try:
        source = open_files(files, reading)
    except InputError as error:
        if reading.key or len(arrays) < 2 or len(files) > 1:
            raise
        # Saying that no array stands out is an answer, and the arrays are listed already.
        return found | {"key": None, "problem": str(error).partition("\n")[0].rstrip(":")}
    assert source.first.origin
    return (
        found
        | source.summary()
        | {
            "key": source.first.origin.key,
            "labels": list(source.first.labels),
            "annotations": list(source.features.flags),
        }
    )


def report(
    model: str,
    output: str,
    scores: str | None,
    color: str | None,
    overwrite: bool,
    read: ReadingOptions,
    resources: ResourceOptions,
) -> dict[str, Any]:
    from streampca.cli.applying import solved_file
    from streampca.engine.apply import stored_scores
    from streampca.report import write_report

    if color and not scores:
        raise SettingsError("--color needs --scores, whose points it colours.")
    run, given = Run(values.resources_of(resources)), values.reading_of(read)
    home, out = (Location.of(path, given.storage_options) for path in (model, output))
    solved = solved_file(home).for_curves(None, run.resources)
    reading = stored_scores.reading(given)
    source = open_files(find_files(scores, reading), reading) if scores else None
    inputs = [home, *values.option_files(read, resources), *(source.locations if source else ())]
    target = Target(out, overwrite, inputs)
    return write_report(run, solved, archive.load_ledger(home), str(home), source, color, target)
