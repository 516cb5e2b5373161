"""Sums and the model that is solved from them. Each is loaded, or solved, only when needed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from streampca import archive
from streampca.engine.batches import Batches, is_small_batch
from streampca.engine.export import protected_by
from streampca.engine.feed import Feed
from streampca.engine.fit import Fit, check_extensible, recipe_for
from streampca.engine.plan import Demand, plan_fit
from streampca.engine.run import Run
from streampca.engine.update import (
    Extension,
    changed_files,
    check_updatable,
    empty_state,
    weight_argument,
)
from streampca.engine.verify import holdings
from streampca.errors import InputError, ModelError
from streampca.ledger import Entry, Ledger
from streampca.locations import Location
from streampca.model import Model
from streampca.publish import Target, locked
from streampca.recipe import Recipe
from streampca.settings import Rank, Resources, Settings
from streampca.sources.input import Reading
from streampca.sources.opening import open_files
from streampca.sources.source import Source
from streampca.sources.weights import weights_of
from streampca.state import State, merge_states, with_rank, with_whole_spectrum

_NOTHING_ADDED = {"rows_added": 0, "rows_verified": 0, "inputs_added": [], "inputs_skipped": []}


@dataclass
class Fitted:
    """What an estimator holds, and what a model file does."""

    recipe: Recipe
    #: The last model that was solved, and whether rows have been added since.
    model: Model | None = None
    is_stale: bool = True
    #: What the last run has to say.
    notes: dict[str, Any] = field(default_factory=dict)
    #: Whether the sums or the ledger differ from those in the file.
    is_changed: bool = False
    _batches: Batches | None = None
    #: The file that it was loaded from, and that file's stamp.
    _file: tuple[Location, str] | None = None
    _inputs: tuple[Location, ...] = ()

    @classmethod
    def of(cls, state: State, model: Model | None, source: Source | None = None) -> "Fitted":
        inputs = tuple(protected_by(source)) if source else ()
        batches = Batches.onto(state)
        return cls(state.recipe, model, model is None, _batches=batches, _inputs=inputs)

    @classmethod
    def empty(cls, source: Source, settings: Settings, sample_weight: Any) -> "Fitted":
        """With no rows yet, for rows like those of a source."""
        check_extensible(settings)
        return cls.of(empty_state(recipe_for(source, settings, sample_weight)), None)

    @classmethod
    def load(cls, location: Location) -> "Fitted":
        stamp = location.stamp() if not location.is_remote and location.exists() else ""
        model = archive.load_model(location)
        recipe = model.recipe if model else archive.load_recipe(location)
        return cls(recipe, model, model is None, _file=(location, stamp))

    def copy(self) -> "Fitted":
        """One that can be extended while this one stays as it is."""
        return replace(self, _batches=self._batches and self._batches.copy())

    def state(self, keep: bool = True) -> State:
        if self._batches:
            return self._batches.state()
        assert self._file
        state = archive.load_state(self._file[0], self.model)
        self._batches = Batches.onto(state) if keep else None
        return state

    def ledger(self) -> Ledger:
        if self._file and not self._batches:
            return archive.load_ledger(self._file[0])
        return self._pending().settled.ledger

    @property
    def rows(self) -> int:
        return self.model.facts.rows if self.model and not self.is_stale else self._pending().rows

    @property
    def files(self) -> list[Location]:
        """What an output must not replace: the model's own file, and the inputs of its runs."""
        return [*self._inputs, *([self._file[0]] if self._file else [])]

    def _pending(self) -> Batches:
        return self._batches or Batches.onto(self.state())

    def _add_batch(self, run: Run, source: Source, sample_weight: Any) -> None:
        batches = self._pending()
        check_updatable(batches.settled)
        batches.add(run, source, sample_weight)
        self._batches, self.is_changed = batches, True
        self.is_stale |= bool(source.shape[0])

    def add(
        self,
        run: Run,
        source: Source,
        sample_weight: Any,
        trust_appends: bool = False,
        owned: bool = False,
    ) -> None:
        """With `owned`, the sums may be written over, and are spoilt by a failure."""
        if is_small_batch(source):
            self._add_batch(run, source, sample_weight)
            return
        check_updatable(state := self.state())
        extension = Extension(run, state, trust_appends, owned)
        extension.add(
            source, weight_argument(self.recipe, sample_weight, bool(source.first.origin))
        )
        run.notes = _NOTHING_ADDED | run.notes | extension.notes()
        self._batches, self.is_changed = Batches.onto(extension.state), True
        self.is_stale |= bool(extension.rows_added)
        self._inputs += tuple(protected_by(source))

    def unseen(self, run: Run, files: Sequence[Location], given: Reading) -> Source | None:
        """The files that it may not hold in full. No other is opened."""
        reading = self.recipe.reading(given)
        run.notes |= _NOTHING_ADDED
        if reading.rows is None:  # A slice counts the rows of all the files.
            files = changed_files(run, self.ledger(), files, reading)
        return open_files(files, reading) if files else None

    def plan(self, run: Run, source: Source | None, sample_weight: Any) -> dict[str, Any]:
        """The plan for adding a source, if all its rows prove new."""
        if source is None:
            return self.summary() | run.summary() | {"model": str(self.files[-1])}
        weights = weights_of(source, weight_argument(self.recipe, sample_weight, from_files=True))
        feed = Feed.for_fit(source, self.recipe, weights, "the model")
        plan = plan_fit(Demand(feed, self.recipe.settings, run.resources, extensible=True))
        return Fit(self.recipe, feed, plan).summary()

    def has_rows_for(self, rank: Rank) -> bool:
        width = self.recipe.width
        needed = width if rank == "mle" else rank if isinstance(rank, int) else 2
        return self.rows >= max(2, needed) or needed > width

    def solved(self, rank: Rank, resources: Resources) -> Model:
        """The model of all the rows. `rank` counts only if there is none yet."""
        if self.is_stale or self.model is None:
            self.model, self.is_stale = with_rank(None, self.state, rank, resources), False
        return self.model

    def update(self, rank: Rank, resources: Resources, keep_count: bool) -> None:
        """Solve so that scores keep their meaning: signs, and k if asked, follow the last model."""
        earlier = self.model
        wanted = earlier.count if earlier and keep_count else rank
        if earlier and not self.is_stale:
            model = with_rank(earlier, self.state, wanted, resources)
            self.is_changed |= model.count != earlier.count
        elif earlier or self.has_rows_for(rank):
            model = with_rank(None, self.state, wanted, resources)
            model = model.following(earlier) if earlier else model
        else:
            return
        self.model, self.is_stale = replace(model, recipe=model.recipe.asking(rank)), False

    def with_rank(self, rank: Rank, resources: Resources) -> "Fitted":
        model = with_rank(None if self.is_stale else self.model, self.state, rank, resources)
        return replace(self.copy(), model=model, is_stale=False)

    def for_curves(self, rank: Rank, resources: Resources) -> Model:
        """The model with the variances past its k, which a solve for a small k does not find."""
        return with_whole_spectrum(self.solved(rank, resources), self.state, resources)

    def summary(self) -> dict[str, Any]:
        own = self.model if self.model and not self.is_stale else self.state()
        return own.summary() | self.notes

    def save(self, target: Target) -> None:
        state, location = self.state(), target.location
        counted = [location for entry in state.ledger.entries if entry.name == location.identity]
        target = replace(target, protected=[*target.protected, *self._inputs, *counted])
        model = None if self.is_stale else self.model
        if location.is_remote:
            archive.save(target, state, model)
            return
        target.check()
        with locked(location):
            own = self._file and self._file[0].identity == location.identity and self._file[1]
            if own and self.is_changed and location.exists() and location.stamp() != own:
                raise ModelError(
                    f"{location}: another run has written it since it was loaded, and saving would "
                    "lose that run's rows. Load it again and repeat the update, or save elsewhere."
                )
            archive.save(target, state, model)
            self._file, self.is_changed = (location, location.stamp()), False


def merged(run: Run, parts: Iterable[Fitted], names: Sequence[str]) -> Fitted:
    """Not yet solved. The sums of a part that is on disk do not stay in memory."""
    inputs: list[Location] = []
    in_shards: set[str] = set()

    def state_of(part: Fitted) -> State:
        state = part.state(keep=False)
        inputs.extend(part._inputs)
        in_shards.update(entry.name for entry in state.ledger.entries if state.ledger.shard)
        return state

    state = merge_states(map(state_of, parts), names)
    for entry in state.ledger.entries:
        if not entry.stamp and entry.name in in_shards:
            _check_one_version(run, state, entry)
    return replace(Fitted.of(state, None), _inputs=tuple(inputs))


def _check_one_version(run: Run, state: State, entry: Entry) -> None:
    """Shards saw other stamps on a file. Each may have had a copy, or it changed between them."""
    if (location := Location.of(entry.name)).is_remote or not location.exists():
        return
    source = open_files([location], state.recipe.reading(Reading(entry.key or None)))
    try:
        holdings(run, source, state.ledger, weights_of(source, state.recipe.weight_key), False)
    except InputError:
        raise InputError(
            f"{entry}: it changed while the shards ran, so they hold a mix of old and new rows. "
            "Fit the shards again."
        ) from None
