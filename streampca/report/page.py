"""Filling the template, and putting the page in place."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from streampca.engine.execute.run import Run
from streampca.errors import redact, require
from streampca.model.ledger import Ledger
from streampca.model.model import Model
from streampca.plot.text import readable, shortened
from streampca.report import facts, pictures
from streampca.report.cloud import Cloud, cloud_of
from streampca.sources.source import Source
from streampca.storage.publish import Target, publishing
from streampca.version import __version__


def write_report(
    run: Run,
    model: Model,
    ledger: Ledger,
    model_name: str,
    source: Source | None,
    color: str | None,
    target: Target,
) -> dict[str, Any]:
    """`source` holds scores, and `color` is the key of a label for its rows."""
    for package in ("jinja2", "matplotlib"):
        require(package, "The report")
    target.check()
    cloud = cloud_of(run, model, ledger, source, color) if source else None
    page = _rendered(_contents(model, ledger, model_name, cloud)).encode()
    with publishing(target) as draft:
        Path(draft.path).write_bytes(page)
    written = {"output": str(target.location), "bytes_written": len(page), "model_id": model.id}
    return written | (cloud.summary() if cloud else {}) | run.summary()


def _contents(model: Model, ledger: Ledger, name: str, cloud: Cloud | None) -> dict[str, Any]:
    with pictures.house_style():
        drawn = {
            "curves": pictures.curves(model),
            "loadings": pictures.loadings(model),
            "scores": pictures.scores(model, cloud) if cloud else [],
        }
    return drawn | {
        "title": redact(name).replace("\\", "/").rpartition("/")[2],
        "headline": facts.headline(model),
        "remarks": list(facts.remarks(model)),
        "choices": facts.choices(model),
        "caveats": list(facts.caveats(model)),
        "components": facts.component_rows(model),
        "count": model.count,
        "making": facts.making(model, name),
        "settings": facts.settings(model),
        "inputs": facts.inputs(ledger),
        "cloud": cloud,
        "version": __version__,
    }


def _rendered(contents: dict[str, Any]) -> str:
    import jinja2
    from markupsafe import Markup

    def asset(name: str) -> Markup:
        return Markup(files("streampca.report").joinpath(name).read_text("utf-8"))

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Markup is ours, and all other text may be a user's.
        finalize=lambda value: value if isinstance(value, Markup) else readable(value),
    )
    environment.filters |= {"short": shortened, "number": "{:,}".format}
    return environment.from_string(str(asset("page.html"))).render(contents, asset=asset)
