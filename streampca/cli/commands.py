"""The commands' signatures and help. The work is in the modules that they import."""

from typing import Annotated

from cyclopts import App, Parameter

from streampca.cli import words
from streampca.cli.options import (
    DryRun,
    Dtype,
    Inputs,
    Interval,
    MessageOptions,
    Missing,
    Model,
    NewModel,
    Output,
    Overwrite,
    Rank,
    ReadingOptions,
    ResourceOptions,
    Shard,
    StatisticsOptions,
)
from streampca.cli.terminal import show
from streampca.version import __version__

app = App(
    name="streampca",
    help="Exact principal component analysis of data too large for memory.",
    help_format="plaintext",
    version=__version__,
    default_parameter=Parameter(negative=()),
)


@app.command(sort_key=1)
def fit(
    *inputs: Inputs,
    output: NewModel,
    n_components: Rank = None,
    scores: Annotated[str | None, Parameter(help="Also write the scores to this file.")] = None,
    partial: Annotated[bool, Parameter(help="Save the sums for merge, without solving.")] = False,
    shard: Shard = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    checkpoint_every: Interval = 60,
    statistics: StatisticsOptions = StatisticsOptions(),
    read: ReadingOptions = ReadingOptions(),
    resources: ResourceOptions = ResourceOptions(),
    messages: MessageOptions = MessageOptions(),
) -> None:
    """Fit a model. By default it retains 99% of the variance."""
    from streampca.cli import fitting

    command = fitting.ModelCommand.of(
        output, n_components, statistics, read, resources, checkpoint_every, dry_run
    )
    show(
        fitting.fit(command, inputs, scores, partial, shard, overwrite),
        messages.json,
        words.of_model,
    )


@app.command(sort_key=2)
def update(
    model: Model,
    /,
    *inputs: Inputs,
    n_components: Rank = None,
    trust_appends: Annotated[
        bool, Parameter(help="Do not check the old rows of an array that has grown.")
    ] = False,
    dry_run: DryRun = False,
    checkpoint_every: Interval = 60,
    statistics: StatisticsOptions = StatisticsOptions(),
    read: ReadingOptions = ReadingOptions(),
    resources: ResourceOptions = ResourceOptions(),
    messages: MessageOptions = MessageOptions(),
) -> None:
    """Add the rows that a model does not hold yet. An absent model is created."""
    from streampca.cli import fitting

    command = fitting.ModelCommand.of(
        model, n_components, statistics, read, resources, checkpoint_every, dry_run
    )
    show(fitting.update(command, inputs, trust_appends), messages.json, words.of_model)


@app.command(sort_key=3)
def merge(
    *models: Annotated[str, Parameter(required=True, help="Models or parts: files or globs.")],
    output: NewModel,
    n_components: Rank = None,
    partial: Annotated[bool, Parameter(help="Save the joined sums, without solving.")] = False,
    overwrite: Overwrite = False,
    storage_options: Annotated[str | None, Parameter(help="JSON for fsspec.")] = None,
    resources: ResourceOptions = ResourceOptions(),
    messages: MessageOptions = MessageOptions(),
) -> None:
    """Join models or parts into the model of all their rows."""
    from streampca.cli import fitting

    command = fitting.ModelCommand.of(
        output,
        n_components,
        StatisticsOptions(),
        ReadingOptions(storage_options=storage_options),
        resources,
    )
    show(fitting.merge(command, models, partial, overwrite), messages.json, words.of_model)


@app.command(sort_key=4)
def transform(
    model: Model,
    /,
    *inputs: Inputs,
    output: Output,
    n_components: Rank = None,
    missing: Missing = None,
    dtype: Dtype = None,
    shard: Shard = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    read: ReadingOptions = ReadingOptions(),
    resources: ResourceOptions = ResourceOptions(),
    messages: MessageOptions = MessageOptions(),
) -> None:
    """Write the scores of some data."""
    from streampca.cli.applying import ApplyCommand
    from streampca.engine.apply import uses

    command = ApplyCommand(
        model, inputs, output, read, resources, n_components, dtype, shard, overwrite, dry_run
    )
    show(command.write(uses.SCORES, missing), messages.json, words.of_output)


@app.command(sort_key=5)
def inverse(
    model: Model,
    /,
    *scores: Annotated[str, Parameter(required=True, help="Scores that this model made.")],
    output: Output,
    dtype: Dtype = None,
    shard: Shard = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    read: ReadingOptions = ReadingOptions(),
    resources: ResourceOptions = ResourceOptions(),
    messages: MessageOptions = MessageOptions(),
) -> None:
    """Reconstruct data from its scores."""
    from streampca.cli.applying import ApplyCommand
    from streampca.engine.apply import uses

    command = ApplyCommand(
        model, scores, output, read, resources, None, dtype, shard, overwrite, dry_run
    )
    show(command.write(uses.RECONSTRUCTION), messages.json, words.of_output)


@app.command(sort_key=6)
def outliers(
    model: Model,
    /,
    *inputs: Inputs,
    output: Output,
    n_components: Rank = None,
    missing: Missing = None,
    dtype: Dtype = None,
    shard: Shard = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    read: ReadingOptions = ReadingOptions(),
    resources: ResourceOptions = ResourceOptions(),
    messages: MessageOptions = MessageOptions(),
) -> None:
    """Write each row's T² and Q, and say how much of the data's variance the model retains."""
    from streampca.cli.applying import ApplyCommand
    from streampca.engine.apply import uses

    command = ApplyCommand(
        model, inputs, output, read, resources, n_components, dtype, shard, overwrite, dry_run
    )
    show(command.write(uses.OUTLIERS, missing), messages.json, words.of_output)


@app.command(sort_key=7)
def report(
    model: Model,
    /,
    *,
    output: Annotated[str, Parameter(name=["--output", "-o"], help="The HTML page to write.")],
    scores: Annotated[str | None, Parameter(help="Scores to draw: a file or a glob.")] = None,
    color: Annotated[
        str | None, Parameter(help="The label in the scores that colours the points.")
    ] = None,
    overwrite: Overwrite = False,
    storage_options: Annotated[str | None, Parameter(help="JSON for fsspec.")] = None,
    resources: ResourceOptions = ResourceOptions(),
    messages: MessageOptions = MessageOptions(),
) -> None:
    """Write one HTML page that shows a model, and needs no network."""
    from streampca.cli import inspecting

    read = ReadingOptions(storage_options=storage_options)
    found = inspecting.report(model, output, scores, color, overwrite, read, resources)
    show(found, messages.json, words.of_report)


@app.command(sort_key=8)
def info(
    path: Annotated[str, Parameter(help="A model, or data: a file, glob or URL.")],
    /,
    *,
    read: ReadingOptions = ReadingOptions(),
    messages: MessageOptions = MessageOptions(),
) -> None:
    """Describe a model, or list a data file's arrays and say which would be read."""
    from streampca.cli import inspecting

    found = inspecting.info(path, read)
    show(found, messages.json, words.of_data if "arrays" in found else words.of_model)
