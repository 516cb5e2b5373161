"""Finding each cell of one grid in another, whatever the order, direction and names of the axes.

The axes are sorted into groups that the two grids' coordinates tie together: latitude alone on a
regular grid, or both axes of a curvilinear one. Each group's cells are matched by their places.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from streampca.arrays import Array
from streampca.errors import InputError, listing
from streampca.sources.alignment.coordinates import comparable, role_of, usual_name
from streampca.sources.labels import Coordinate, Features

_ADVICE = "Put them on one grid first, as with xarray's sel or interp."


class Sides(NamedTuple):
    """What messages call the thing that is aligned, and the thing that it is aligned with."""

    found: str
    wanted: str


@dataclass(frozen=True)
class _Group:
    found_dims: tuple[str, ...]
    wanted_dims: tuple[str, ...]
    #: The names, on each side, of the coordinates that stand for the same thing.
    pairs: tuple[tuple[str, str], ...] = ()


def match_cells(found: Features, wanted: Features, sides: Sides, spread: bool = False) -> Array:
    """For each wanted cell, the position of the same cell among those found.

    With `spread`, what is found is a mask or weights: it may lack axes, and have other cells too.
    """
    assert found.dims
    assert wanted.dims
    groups = _tied_by_coordinates(found, wanted)
    groups += _bare_axes(found, wanted, groups, sides, spread)
    positions = np.arange(found.count).reshape(found.shape)
    order = np.zeros(wanted.shape, np.intp)
    for group in groups:
        along = tuple(slice(None) if dim in group.found_dims else 0 for dim in found.dims)
        own = Coordinate(
            tuple(dim for dim in found.dims if dim in group.found_dims), positions[along]
        )
        offsets = own.spread(group.found_dims, _sizes(found, group.found_dims)).ravel()
        picked = offsets[_picks(found, wanted, group, sides, spread)]
        picked = picked.reshape(_sizes(wanted, group.wanted_dims))
        order += Coordinate(group.wanted_dims, picked).spread(wanted.dims, wanted.shape)
    return order.ravel()


def _sizes(features: Features, dims: tuple[str, ...]) -> tuple[int, ...]:
    sizes = dict(zip(features.dims or (), features.shape, strict=True))
    return tuple(sizes[dim] for dim in dims)


def _paired(
    found: list[str], wanted: list[str], tests: list[Callable[[str, str], bool]]
) -> Iterator[tuple[str, str]]:
    """The pairs that each test in turn singles out. They are taken off the two lists."""
    for is_same in tests:
        for own in list(found):
            if len(partners := [other for other in wanted if is_same(own, other)]) == 1:
                found.remove(own)
                wanted.remove(partners[0])
                yield own, partners[0]


def _tied_by_coordinates(found: Features, wanted: Features) -> list[_Group]:
    def same_role(own: str, other: str) -> bool:
        return role_of(own, found.coords[own]) == role_of(other, wanted.coords[other])

    def same_axis_values(own: str, other: str) -> bool:
        first, second = found.coords[own], wanted.coords[other]
        if first.dims != (own,) or second.dims != (other,) or _are_rivals(own, other):
            return False
        first_values, second_values, _ = comparable(first, second, "")
        return _coincide(np.sort(first_values), np.sort(second_values), 0)

    tests = [str.__eq__, same_role, _same_usual_name, same_axis_values]
    groups: list[_Group] = []
    for own, other in _paired(list(found.coords), list(wanted.coords), tests):
        group = _Group(found.coords[own].dims, wanted.coords[other].dims, ((own, other),))
        for earlier in [one for one in groups if _share_an_axis(one, group)]:
            groups.remove(earlier)
            group = _joined(earlier, group)
        groups.append(group)
    return groups


def _same_usual_name(own: str, other: str) -> bool:
    return usual_name(own) == usual_name(other)


def _are_rivals(own: str, other: str) -> bool:
    """A latitude is not a longitude, even where they have the same values."""
    return {usual_name(own), usual_name(other)} == {"latitude", "longitude"}


def _share_an_axis(first: _Group, second: _Group) -> bool:
    return bool(
        set(first.found_dims) & set(second.found_dims)
        or set(first.wanted_dims) & set(second.wanted_dims)
    )


def _joined(first: _Group, second: _Group) -> _Group:
    found_dims = tuple(dict.fromkeys(first.found_dims + second.found_dims))
    wanted_dims = tuple(dict.fromkeys(first.wanted_dims + second.wanted_dims))
    return _Group(found_dims, wanted_dims, first.pairs + second.pairs)


def _bare_axes(
    found: Features, wanted: Features, tied: list[_Group], sides: Sides, spread: bool
) -> list[_Group]:
    """The axes that no shared coordinate describes go by their names, or else by their order."""

    def left(features: Features, taken: set[str]) -> list[str]:
        sizes = zip(features.dims or (), features.shape, strict=True)
        return [dim for dim, size in sizes if size > 1 and dim not in taken]

    own = left(found, {dim for group in tied for dim in group.found_dims})
    other = left(wanted, {dim for group in tied for dim in group.wanted_dims})
    pairs = list(_paired(own, other, [str.__eq__, _same_usual_name]))
    if own or not spread:
        # Names that say nothing of each other leave only the order, unless values speak against it.
        labelled = set(own) & set(found.coords) and set(other) & set(wanted.coords)
        if labelled or len(own) != len(other):
            raise _mismatch(found, wanted, sides)
        pairs += zip(own, other, strict=True)
    if any(_sizes(found, (first,)) != _sizes(wanted, (second,)) for first, second in pairs):
        raise _mismatch(found, wanted, sides)
    return [_Group((first,), (second,)) for first, second in pairs]


def _mismatch(found: Features, wanted: Features, sides: Sides) -> InputError:
    own, other = (
        ", ".join(f"{dim}: {size}" for dim, size in zip(one.dims or (), one.shape, strict=True))
        for one in (found, wanted)
    )
    return InputError(
        f"{sides.found} has the axes ({own}), and {sides.wanted} has ({other}), which cannot be "
        f"matched with them. Check the sample axes. If they are right: {_ADVICE}"
    )


def _picks(found: Features, wanted: Features, group: _Group, sides: Sides, spread: bool) -> Array:
    """For each wanted cell of a group, the number of the found one at its place."""
    own_shape, other_shape = _sizes(found, group.found_dims), _sizes(wanted, group.wanted_dims)
    own_places, other_places, periods = [], [], []
    for own, other in group.pairs:
        first, second = found.coords[own], wanted.coords[other]
        first_values, second_values, period = comparable(first, second, role_of(other, second))
        own_places.append(Coordinate(first.dims, first_values).spread(group.found_dims, own_shape))
        other_places.append(
            Coordinate(second.dims, second_values).spread(group.wanted_dims, other_shape)
        )
        periods.append(period)
    if own_shape == other_shape and all(map(_coincide, own_places, other_places, periods)):
        return np.arange(prod(own_shape))
    # A cyclic grid has both 0 and 360, which differ only if longitudes do not wrap.
    for tried in (periods, [0.0] * len(periods))[: 1 + any(periods)]:
        picks = _nearest(own_places, other_places, tried)
        is_one_to_one = len(np.unique(picks)) == len(picks) == prod(own_shape)
        if picks.min() >= 0 and (spread or is_one_to_one):
            return picks
    telling = tuple(
        (own, other)
        for own, other in group.pairs
        if not (_only_counts(own, found) and _only_counts(other, wanted))
    )
    if telling and telling != group.pairs:
        return _picks(found, wanted, replace(group, pairs=telling), sides, spread)
    raise _other_places(found, wanted, group, sides)


def _only_counts(name: str, features: Features) -> bool:
    """Whether a coordinate just numbers its axis, from 0 or 1."""
    one = features.coords[name]
    if one.dims != (name,) or one.values.dtype.kind not in "iu" or one.attrs.get("units"):
        return False
    return one.values[0] in (0, 1) and bool((np.diff(one.values) == 1).all())


def _coincide(first: Array, second: Array, period: float) -> bool:
    if first.shape != second.shape:
        return False
    apart = (first - second + period / 2) % period - period / 2 if period else first - second
    return bool(((np.abs(apart) <= 1) | (np.isnan(first) & np.isnan(second))).all())


def _nearest(found: list[Array], wanted: list[Array], periods: list[float]) -> Array:
    """For each wanted point, the found one at its place; -1 unless there is just one."""
    from scipy.spatial import KDTree

    def points(coordinates: list[Array]) -> Array:
        # The second remainder is for a tiny negative value, whose first is the period itself.
        columns = (
            np.nan_to_num(one.ravel()) % period % period if period else np.nan_to_num(one.ravel())
            for one, period in zip(coordinates, periods, strict=True)
        )
        return np.column_stack(list(columns))

    tree = KDTree(points(found), boxsize=periods if any(periods) else None)
    distances, picks = tree.query(points(wanted), k=2, p=np.inf, distance_upper_bound=1 + 1e-9)
    return np.where(distances[:, 0] < distances[:, 1], picks[:, 0], -1)


def _other_places(found: Features, wanted: Features, group: _Group, sides: Sides) -> InputError:
    def described(features: Features, names: list[str]) -> str:
        return " and ".join(_described(name, features.coords[name]) for name in names)

    own, other = map(list, zip(*group.pairs, strict=True))
    return InputError(
        f"{sides.found} has {described(found, own)}, and {sides.wanted} has "
        f"{described(wanted, other)}. These are not the same places, one for one. {_ADVICE}"
    )


def _described(name: str, coordinate: Coordinate) -> str:
    values = coordinate.values.ravel()
    shown = [*values[:3], "…", values[-1]] if len(values) > 5 else values
    unit = f" {coordinate.attrs['units']}" if coordinate.attrs.get("units") else ""
    return f"{len(values):,} values of '{name}' ({listing(shown)}{unit})"
