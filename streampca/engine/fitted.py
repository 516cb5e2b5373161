"""What an estimator holds, and what a model file stores: sums, and the model solved from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from streampca.engine.execute.run import Run
from streampca.engine.extend.batches import Pending
from streampca.engine.extend.reread import Reopen, reread
from streampca.errors import InputError, PrecisionError
from streampca.model import archive
from streampca.model.ledger import Ledger
from streampca.model.model import Model
from streampca.model.recipe import Recipe
from streampca.model.sums import Sums, with_rank, with_whole_spectrum
from streampca.settings import Rank, Resources
from streampca.storage.locations import Location
from streampca.storage.publish import Target


@dataclass
class Fitted:
    """The sums are loaded, and the model is solved, only when they are needed."""

    recipe: Recipe
    #: The last model that was solved, and whether rows have been added since.
    model: Model | None = None
    is_stale: bool = True
    #: The sums, once they are in memory; and the file that has them until then.
    pending: Pending | None = None
    file: Location | None = None
    #: Whether the sums, the ledger or k differ from those in that file.
    is_changed: bool = False
    #: The files that it has read, which no output may replace.
    inputs: tuple[Location, ...] = ()
    #: The rows in memory that it was fitted on, for as long as their owner keeps them.
    in_memory: Reopen | None = None
    #: Each model file that its rows have come from or gone to, with the stamp that it had then.
    stamps: Mapping[str, str] = field(default_factory=dict)
    #: The estimator's own parameters, when they were last found to agree with the recipe.
    agreed: tuple[Any, ...] = ()
    #: What the last run has to say.
    notes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, sums: Sums, model: Model | None = None, **rest: Any) -> "Fitted":
        return cls(sums.recipe, model, model is None, Pending(sums), **rest)

    @classmethod
    def load(cls, location: Location) -> "Fitted":
        recipe, model, stamp = archive.load(location)
        return cls(recipe, model, model is None, file=location, stamps={location.identity: stamp})

    def sums(self) -> Sums:
        return self.loaded().summed()

    def loaded(self, keep: bool = True) -> Pending:
        if self.pending:
            return self.pending
        assert self.file
        pending = Pending(archive.load_sums(self.file, self.model))
        self.pending = pending if keep else None
        return pending

    def ledger(self) -> Ledger:
        if self.file and not self.pending:
            return archive.load_ledger(self.file)
        return self.loaded().sums.ledger

    @property
    def rows(self) -> int:
        return self.model.facts.rows if self.model and not self.is_stale else self.loaded().rows

    @property
    def files(self) -> list[Location]:
        """What an output must not replace: the model's own file, and the inputs of its runs."""
        return [*self.inputs, *([self.file] if self.file else [])]

    def has_rows_for(self, rank: Rank) -> bool:
        width = self.recipe.width
        needed = width if rank == "mle" else rank if isinstance(rank, int) else 2
        return self.rows >= max(2, needed) or needed > width

    def solved(self, rank: Rank, resources: Resources) -> Model:
        """The model of all the rows. `rank` counts only if there is none yet."""
        if self.is_stale or self.model is None:
            self.model, self.is_stale = self.solving(None, rank, resources), False
        return self.model

    def with_rank(self, rank: Rank, resources: Resources) -> "Fitted":
        other = replace(self)
        model = other.solving(None if self.is_stale else self.model, rank, resources)
        return replace(other, model=model, is_stale=False)

    def solving(self, model: Model | None, rank: Rank, resources: Resources) -> Model:
        """As `with_rank` does. Float32 sums that cannot vouch for it are first made again."""
        try:
            return with_rank(model, self.sums, rank, resources)
        except PrecisionError as error:
            finding, run = str(error), Run(resources)
        try:
            self.pending = Pending(reread(run, self.sums(), self.in_memory))
        except InputError as error:
            raise PrecisionError(
                f"{finding}. They cannot be made again in float64, since {error}. Ask for no more "
                'components than that, or fit again with precision="float64" (--precision float64).'
            ) from None
        passes = self.notes.get("passes", 0) + run.passes
        self.notes = self.notes | {"passes": passes, "rows_read_again": run.rows_read}
        self.is_changed = True
        return with_rank(model, self.sums, rank, resources)

    def for_curves(self, rank: Rank, resources: Resources) -> Model:
        """The model with the variances past its k, which a solve for a small k does not find."""
        return with_whole_spectrum(self.solved(rank, resources), self.sums, resources)

    def summary(self) -> dict[str, Any]:
        own = self.model if self.model and not self.is_stale else self.sums()
        return own.summary() | self.notes

    def save(self, target: Target) -> None:
        sums, location = self.sums(), target.location
        is_counted = any(
            location.identity in (entry.name, *entry.companions) for entry in sums.ledger.entries
        )
        protected = [*target.protected, *self.inputs, *[location] * is_counted]
        as_read = self.stamps.get(location.identity, target.stamp)
        target = replace(target, protected=protected, stamp=as_read)
        stamp = archive.save(target, sums, None if self.is_stale else self.model)
        self.stamps = {**self.stamps, location.identity: stamp}
        self.file, self.is_changed = location, False

    def as_plain(self) -> dict[str, Any]:
        """In Python's own types, for a pickle that outlives any class of ours."""
        file = archive.as_bytes(self.sums(), self.model)
        return {"file": file, "is_stale": self.is_stale, "stamps": self.stamps, "notes": self.notes}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Fitted":
        rest = {name: plain[name] for name in ("is_stale", "stamps", "notes")}
        return replace(cls.of(*archive.from_bytes(plain["file"])), **rest)
