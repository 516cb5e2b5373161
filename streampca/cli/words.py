"""A command's summary, in words."""

from collections.abc import Iterator
from typing import Any

from streampca.errors import listing, size_text

Summary = dict[str, Any]
_SHOWN = 5


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def of_model(found: Summary) -> Iterator[str]:
    if "predicted_memory" in found:
        yield from _of_plan(found)
        return
    if "rows_added" in found:
        yield from _of_update(found)
    size = f"{_count(found['n_samples'], 'row')} × {_count(found['n_features'], 'column')}"
    if found.get("partial"):
        part = f"shard {found['shard']}, " if found["shard"] else ""
        yield f"{found['model']}: {part}the sums of {size}, not yet solved."
    else:
        yield f"{found['model']}: {size}, by the {found['solver']} solver."
        yield from _of_components(found)
    yield from _of_left_out(found)
    yield from _of_set_aside(found)
    if "settings" in found:
        given = (f"{name}={value!r:.60}" for name, value in found["settings"].items() if value)
        yield f"Settings: {', '.join(given)}"
        yield f"Inputs: {listing(one['input'] for one in found['inputs']) or 'arrays in memory'}"
    yield from _of_run(found)
    if "scores" in found:
        yield from of_output(found["scores"])


def _of_components(found: Summary) -> Iterator[str]:
    count, total = found["n_components"], 0.0
    yield f"k = {count:,} retains {found['retained']:.2%} of the variance."
    yield f"{'':6}{'variance':>12}{'share':>9}{'total':>9}"
    for k, share in enumerate(found["explained_variance_ratio"][:_SHOWN]):
        total += share
        yield f"  PC{k + 1:<2}{found['explained_variance'][k]:12.5g}{share:9.2%}{total:9.2%}"
    if count > _SHOWN:
        yield f"  and {count - _SHOWN:,} more"
    if drift := found["drift"]:
        yield (
            f"Drift in the last update: {drift['largest_angle_degrees']:.3g}° at most; "
            f"the lowest cosine is {min(drift['cosines']):.4f}."
        )
    if found["largest_column_share"] > 0.5 and found["columns_used"] > 1 and not found["scaled"]:
        yield (
            f"Column {found['largest_column']!r} holds {found['largest_column_share']:.1%} of the "
            "variance. If the columns have different units, use --scale."
        )


def _of_left_out(found: Summary) -> Iterator[str]:
    counts = {"row": found["rows_dropped"], "column": found.get("columns_wholly_missing", 0)}
    if missing := [_count(number, noun) for noun, number in counts.items() if number]:
        yield f"Left out for missing values: {' and '.join(missing)}."
    if constant := found.get("constant_columns"):
        yield f"Constant columns, which add nothing: {listing(map(repr, constant))}."


def _of_set_aside(found: Summary) -> Iterator[str]:
    if columns := found.get("columns_set_aside"):
        described = (f"{name!r} ({reason})" for name, reason in columns.items())
        yield f"Not features: {listing(described, 20)}."


def _of_update(found: Summary) -> Iterator[str]:
    if found["rows_added"]:
        yield f"Added {_count(found['rows_added'], 'row')} from {listing(found['inputs_added'])}."
    else:
        yield "Nothing new: the model holds all these rows already."
    if shift := found.get("shift"):
        yield f"Furthest from the earlier rows: {_of_shift(**shift[0])}."
    for skipped in found["inputs_skipped"][:_SHOWN]:
        yield f"Skipped {skipped['input']}: {skipped['reason']}."
    if (more := len(found["inputs_skipped"]) - _SHOWN) > 0:
        yield f"Skipped {more:,} more."
    if found["rows_verified"]:
        yield f"Checked {_count(found['rows_verified'], 'row')} against the ledger."


def _of_shift(column: str | int, mean_shift: float | None, spread_ratio: float | None) -> str:
    if mean_shift is None:
        return f"column {column!r}, which was constant"
    spread = "" if spread_ratio is None else f", with {spread_ratio:.3g} times the spread"
    return f"column {column!r}, by {mean_shift:+.3g} standard deviations{spread}"


def _of_run(found: Summary) -> Iterator[str]:
    if found.get("absent_chunks"):
        yield f"{_count(found['absent_chunks'], 'chunk')} had never been written."
    if again := found.get("rows_read_again"):
        yield f"Read {_count(again, 'row')} again in float64, since float32 sums were too coarse."
    if found.get("rows_read"):
        seconds, passes = found["seconds"], found["passes"]
        rate = size_text(found["bytes_read"] * passes / seconds)
        yield (
            f"Read {_count(found['rows_read'], 'row')} in {passes} pass{'es' * (passes != 1)}: "
            f"{seconds:.3g} s, {rate}/s."
        )


def _of_plan(found: Summary) -> Iterator[str]:
    yield f"Input:   {found['reading']}"
    yield from _of_set_aside(found)
    if "solver" in found:
        yield f"Solver:  {found['solver']} ({found['reason']})"
    yield f"Passes:  {'about ' * (found.get('solver') == 'iterative')}{found['passes']}"
    yield f"Tasks:   {found['tasks']:,} in each pass"
    memory, budget = size_text(found["predicted_memory"]), size_text(found["memory_budget"])
    yield f"Memory:  about {memory}, of a budget of {budget}"


def of_output(found: Summary) -> Iterator[str]:
    if "predicted_memory" in found:
        yield from _of_plan(found)
        return
    shape = " × ".join(f"{size:,}" for size in found["shape"])
    yield (
        f"{found['output']}: {shape}, {found['dtype']}, {size_text(found['bytes_written'])} "
        f"({found['size_ratio']:.3g} times the input)."
    )
    if found.get("retained") is not None:
        yield (
            f"The model retains {found['retained']:.2%} of this data's variance, and "
            f"{found['retained_in_training']:.2%} of the training data's."
        )
    yield from _of_run(found)


def of_report(found: Summary) -> Iterator[str]:
    yield f"{found['output']}: {size_text(found['bytes_written'])}."


def of_data(found: Summary) -> Iterator[str]:
    others = f" (the first of {found['files']:,} files)" if found["files"] > 1 else ""
    yield f"{found['path']}{others}: {found['format']}"
    # The array that would be read comes first, since a long list is cut short.
    arrays = sorted(found["arrays"], key=lambda one: one["key"] != found["key"])
    width = max((len(one["key"]) for one in arrays[:40]), default=0)
    for one in arrays[:40]:
        mark = "*" if one["key"] == found["key"] else " "
        yield f" {mark} {one['key'] or '/':{width}}  {one['description']}"
    if len(arrays) > 40:
        yield f"   and {len(arrays) - 40:,} more, which --json lists"
    yield found.get("problem") or f"Would read {found['reading']}"
    yield from _of_set_aside(found)
    for name in ("labels", "annotations"):
        if found.get(name):
            yield f"{name.capitalize()}: {listing(found[name], 10)}"
