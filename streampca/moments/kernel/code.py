"""The kernel's code. For each run of rows, it does this:

    packed = factor · ((rows − far) − (near + noise · dither))
    stop, unless each column's squares are within its limit
    totals += the columns' sums, their sums times the noise, and their squares
    scatter += packedᵀ · packed, a tile at a time

`far`, `near`, `dither` and `limit` have a value for each column; `factor` and `noise`, one for each
row. Only the lower triangle of `scatter` comes out true.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from streampca.arrays import ceil_div
from streampca.moments.kernel import shape as rows_of
from streampca.moments.kernel.builder import BYTE, DOUBLE, INDEX, Builder, Value, type_of
from streampca.moments.kernel.shape import TILE_VECTORS, Shape

_CACHE_LINE = 64
# Past this width the scatter is out of the nearest caches, so each tile of it is asked for early.
_CACHED_WIDTH = 256
# The packed panels that are visited together take this much, so that they stay in the second cache.
_GROUP_BYTES = 2**19
# A 64-bit integer without these low bits is exact in float64.
_LOW_BITS = 0x7FF


class Arguments(NamedTuple):
    """Those of `add_rows`, in order. It returns the number of rows that it has added."""

    scatter: Value
    block: Value
    #: The bytes from one row to the next, and from one column to the next; the number of rows.
    row_stride: Value
    column_stride: Value
    count: Value
    noise: Value
    factors: Value
    settings: Value
    totals: Value
    scratch: Value
    #: A byte for each panel: whether this call adds that panel's columns of the scatter.
    is_own: Value


def module_for(shape: Shape) -> Any:
    module, real, double = ir.Module(), type_of(shape.real).as_pointer(), DOUBLE.as_pointer()
    byte, stored = BYTE.as_pointer(), type_of(shape.stored).as_pointer()
    types = Arguments(double, stored, INDEX, INDEX, INDEX, real, real, real, double, real, byte)
    b = Builder.of_function(module, "add_rows", INDEX, list(types))
    given = Arguments(*b.function.args)
    with b.each(0, given.count, shape.depth) as first:
        run = given._replace(
            block=b.bytes_on(given.block, b.times(first, given.row_stride)),
            count=b.least(b.minus(given.count, first), shape.depth),
            noise=b.at(given.noise, first),
            factors=b.at(given.factors, first),
        )
        whole_panels, last_columns = divmod(shape.width, shape.panel)
        with b.each(0, whole_panels) as number:
            _pack_panel(b, shape, run, number, shape.panel)
        if last_columns:
            _pack_panel(b, shape, run, whole_panels, last_columns)
        with b.if_then(b.not_(_is_within_limits(b, shape, run))):
            b.ret(first)
        _add_totals(b, shape, run)
        _multiply(b, shape, run)
    b.ret(given.count)
    return module


def _run_totals(b: Builder, shape: Shape, run: Arguments, row: int, column: Value) -> Value:
    return b.at(run.scratch, (shape.depth + row) * shape.padded, column)


def _pack_panel(b: Builder, shape: Shape, run: Arguments, number: Value, columns: int) -> None:
    """Lay one panel's columns of the run side by side, and total them on the way."""
    lanes, start = shape.lanes, b.times(number, shape.panel)
    vectors = range(0, columns, lanes)
    zero = ir.VectorType(type_of(shape.real), lanes)(None)
    totals = {at: [b.variable(zero) for _ in range(rows_of.SQUARED_SQUARES)] for at in vectors}
    far, near, dither = (
        {at: b.read(b.at(run.settings, row * shape.padded, start, at), lanes) for at in vectors}
        for row in (rows_of.FAR, rows_of.NEAR, rows_of.DITHER)
    )
    packed = b.at(run.scratch, b.times(start, shape.depth))
    with b.each(0, run.count) as row:
        stored = b.bytes_on(run.block, b.times(row, run.row_stride))
        noise = b.repeated(b.at(run.noise, row), lanes) if shape.real.itemsize == 4 else None
        factor = b.repeated(b.at(run.factors, row), lanes) if shape.is_weighted else None
        for at in vectors:
            raw = _read_stored(b, shape, run, stored, b.plus(start, at), min(lanes, columns - at))
            values = _shifted(b, shape, raw, far[at])
            if noise:
                values = b.fsub(values, b.multiply_add(noise, dither[at], near[at]))
            values = b.fmul(values, factor) if factor else values
            b.write(values, b.at(packed, b.times(row, shape.panel), at))
            sums, noise_sums, squares = totals[at]
            weighted = b.fmul(values, factor) if factor else values
            b.store(b.fadd(b.load(sums), weighted), sums)
            b.store(b.multiply_add(values, values, b.load(squares)), squares)
            if noise:
                b.store(b.multiply_add(weighted, noise, b.load(noise_sums)), noise_sums)
    for at in vectors:
        for row, total in enumerate(totals[at]):
            b.write(b.load(total), _run_totals(b, shape, run, row, b.plus(start, at)))


def _read_stored(
    b: Builder, shape: Shape, run: Arguments, row: Value, column: Value, count: int
) -> Value:
    """Only the row's own bytes are read. The lanes past `count` are zeros."""
    if not shape.is_contiguous:
        first = b.bytes_on(row, b.times(column, run.column_stride))
        return b.shuffled(b.gather(first, run.column_stride, count), list(range(shape.lanes)))
    if shape.panels > 1:  # The next panel, which the processor would not foresee.
        b.prefetch(b.at(row, column, shape.panel))
    return b.shuffled(b.read(b.at(row, column), count), list(range(shape.lanes)))


def _shifted(b: Builder, shape: Shape, raw: Value, shift: Value) -> Value:
    """Stored values less their shift, in the type of the products."""
    if shape.stored.kind == "f":
        return b.fsub(raw if raw.type == shift.type else b.fpext(raw, shift.type), shift)
    as_real = b.sitofp if shape.stored.kind == "i" else b.uitofp
    if shape.stored.itemsize < 8:
        return b.fsub(as_real(raw, shift.type), shift)
    # These have more digits than float64, and their last ones may be all that varies.
    low = b.and_(raw, raw.type([_LOW_BITS] * shape.lanes))
    return b.fadd(b.fsub(as_real(b.sub(raw, low), shift.type), shift), as_real(low, shift.type))


def _is_within_limits(b: Builder, shape: Shape, run: Arguments) -> Value:
    """No NaN or infinity, no squares past their limit, and none that have vanished."""
    lanes, every_lane = shape.lanes, ir.IntType(shape.lanes)
    verdict = b.variable(every_lane(-1))
    with b.each(0, shape.width, lanes) as column:
        sums, noise_sums, squares = (
            b.read(_run_totals(b, shape, run, row, column), lanes)
            for row in (rows_of.SUMS, rows_of.NOISE_SUMS, rows_of.SQUARES)
        )
        limit = b.read(b.at(run.settings, rows_of.LIMIT * shape.padded, column), lanes)
        zero = sums.type(None)
        is_finite = b.fcmp_ordered("==", b.fsub(sums, sums), zero)
        is_kept = b.or_(b.fcmp_ordered(">", squares, zero), b.fcmp_ordered("==", noise_sums, zero))
        is_good = b.and_(b.and_(is_finite, is_kept), b.fcmp_ordered("<=", squares, limit))
        b.store(b.and_(b.load(verdict), b.bitcast(is_good, every_lane)), verdict)
    return b.icmp_signed("==", b.load(verdict), every_lane(-1))


def _add_totals(b: Builder, shape: Shape, run: Arguments) -> None:
    with b.each(0, shape.width, shape.lanes) as column:
        found = [
            b.widened(b.read(_run_totals(b, shape, run, row, column), shape.lanes))
            for row in range(rows_of.SQUARED_SQUARES)
        ]
        found.append(b.fmul(found[rows_of.SQUARES], found[rows_of.SQUARES]))
        for row, values in enumerate(found):
            b.add_in_float64(values, b.at(run.totals, row * shape.padded, column))


def _multiply(b: Builder, shape: Shape, run: Arguments) -> None:
    """Go down the scatter from its diagonal, a group of panels at a time, and a tile at a time."""
    most_vectors = min(TILE_VECTORS, ceil_div(shape.width, shape.lanes))
    tiles = [_tile(b.module, shape, vectors) for vectors in range(1, most_vectors + 1)]
    group = shape.panel * max(1, _GROUP_BYTES // (shape.panel * shape.depth * shape.real.itemsize))
    with (
        b.each(0, shape.width, group) as first,
        b.each(first, shape.width, shape.tile_rows) as top,
        b.each(first, b.least(b.plus(first, group), b.plus(top, 1)), shape.panel) as left,
    ):
        is_own = b.load(b.at(run.is_own, b.udiv(left, INDEX(shape.panel))))
        inside = b.urem(top, INDEX(shape.panel))
        arguments = [
            b.at(run.scratch, b.times(b.minus(top, inside), shape.depth), inside),
            b.at(run.scratch, b.times(left, shape.depth)),
            run.count,
            b.at(run.scatter, b.times(top, shape.width), left),
            b.minus(shape.width, top),
            b.minus(shape.width, left),
        ]
        # A tile on the diagonal needs only the vectors up to it.
        last_vector = b.least(b.udiv(b.minus(top, left), INDEX(shape.lanes)), len(tiles) - 1)
        for at, tile in enumerate(tiles):
            is_it = b.icmp_signed("==", last_vector, INDEX(at))
            with b.if_then(b.and_(is_it, b.icmp_unsigned("!=", is_own, BYTE(0)))):
                b.call(tile, arguments)


def _tile(module: Any, shape: Shape, vectors: int) -> Any:
    """A function that sums one tile's products in registers, and adds them to the scatter."""
    real, lanes = type_of(shape.real), shape.lanes
    types = [real.as_pointer(), real.as_pointer(), INDEX, DOUBLE.as_pointer(), INDEX, INDEX]
    b = Builder.of_function(module, f"tile_{vectors}", ir.VoidType(), types)
    down, across, count, target, rows_left, columns_left = b.function.args
    rows, columns = range(shape.tile_rows), range(0, vectors * lanes, lanes)
    spilled = b.alloca(real, len(rows) * shape.panel)
    sums = {(i, j): b.variable(ir.VectorType(real, lanes)(None)) for i in rows for j in columns}
    for i in rows if shape.width > _CACHED_WIDTH else ():
        for j in range(0, vectors * lanes + 1, _CACHE_LINE // 8):
            b.prefetch(b.at(target, i * shape.width + j))

    with b.each(0, b.times(count, shape.panel), shape.panel) as row:
        operands = {j: b.read(b.at(across, row, j), lanes) for j in columns}
        for i in rows:
            one = b.repeated(b.at(down, row, i), lanes)
            for j in columns:
                b.store(b.multiply_add(one, operands[j], b.load(sums[i, j])), sums[i, j])

    is_inside = b.and_(b.is_less(rows[-1], rows_left), b.is_less(columns.stop - 1, columns_left))
    with b.if_then(is_inside, likely=True):
        for (i, j), total in sums.items():
            b.add_in_float64(b.load(total), b.at(target, i * shape.width + j))
        b.ret_void()
    # A tile that overhangs the scatter's edge is added a value at a time.
    for (i, j), total in sums.items():
        b.write(b.load(total), b.at(spilled, i * shape.panel + j))
    with (
        b.each(0, b.least(rows_left, len(rows))) as i,
        b.each(0, b.least(columns_left, columns.stop)) as j,
    ):
        value = b.read(b.at(spilled, b.times(i, shape.panel), j), 1)
        b.add_in_float64(value, b.at(target, b.times(i, shape.width), j))
    b.ret_void()
    return b.function
