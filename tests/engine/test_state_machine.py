"""Adding, growing, rerunning, interrupting and merging in any order, against a list of rows."""

import os
import shutil
import tempfile
from contextlib import suppress
from unittest import mock

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import assert_exact, make_data, write_h5

from streampca import load
from streampca.cli import run
from streampca.engine.execute import cuts
from streampca.engine.execute.checkpoint import Checkpoint

COUNTS = st.integers(1, 60)
PICKS = st.integers(0, 99)


class Pipeline(RuleBasedStateMachine):
    @initialize()
    def first_night(self):
        self.folder, self.serial = tempfile.mkdtemp(dir="."), 0
        self.model = f"{self.folder}/model.h5"
        #: The rows of each file, and how many of them the model holds.
        self.files, self.held, self.counted = {}, {}, []
        self.add(20)
        self.update()

    def rows(self, count):
        self.serial += 1
        return make_data(count, 4, self.serial, offset=1e6 + self.serial)

    def name(self):
        self.serial += 1
        return f"{self.folder}/data-{self.serial}.h5"

    def pick(self, number):
        return sorted(self.files)[number % len(self.files)]

    def command(self):
        return ["update", self.model, f"{self.folder}/*.h5", "-k", "3", "--checkpoint-every", "0"]

    @rule(count=COUNTS)
    def add(self, count):
        rows = self.rows(count)
        self.files[write_h5(self.name(), rows)] = rows

    @rule(number=PICKS, count=COUNTS)
    def grow(self, number, count):
        name = self.pick(number)
        self.files[name] = np.vstack([self.files[name], self.rows(count)])
        write_h5(name, self.files[name])

    @rule(number=PICKS)
    def move(self, number):
        old, new = self.pick(number), self.name()
        os.rename(old, new)
        self.files[new], self.held[new] = self.files.pop(old), self.held.get(old, 0)

    @rule(number=PICKS)
    def copy_and_update(self, number):
        name = self.pick(number)
        if self.held.get(name):
            copy = shutil.copy(name, self.name())
            self.update()
            os.remove(copy)

    @precondition(lambda self: len(self.files) > 1)
    @rule(number=PICKS)
    def delete(self, number):
        os.remove(name := self.pick(number))
        del self.files[name]

    @rule()
    def update(self):
        assert run(self.command()) == 0
        self.count_all()

    def count_all(self):
        for name, rows in self.files.items():
            self.counted.append(rows[self.held.get(name, 0) :])
            self.held[name] = len(rows)

    @rule(waves=st.integers(1, 2), resume=st.booleans())
    def interrupt(self, waves, resume):
        put, calls = Checkpoint.put, []

        def put_and_stop(*arguments, **options):
            put(*arguments, **options)
            calls.append(1)
            if len(calls) == waves:
                raise KeyboardInterrupt

        with mock.patch.object(Checkpoint, "put", put_and_stop), suppress(KeyboardInterrupt):
            assert run(self.command()) == 0
            self.count_all()
        if resume:
            self.update()

    @rule(count=COUNTS, shards=st.integers(1, 3))
    def merge(self, count, shards):
        name, rows = self.name(), self.rows(count)
        parts = [f"{self.folder}/{number}.part" for number in range(shards)]
        write_h5(name, rows)
        for number, part in enumerate(parts):
            assert (
                run(["fit", name, "-o", part, "--shard", f"{number}/{shards}", "--overwrite"]) == 0
            )
        assert run(["merge", self.model, *parts, "-o", f"{self.folder}/merged"]) == 0
        os.replace(f"{self.folder}/merged", self.model)
        self.files[name], self.held[name] = rows, count
        self.counted.append(rows)

    @invariant()
    def the_model_holds_each_row_once(self):
        pca, rows = load(self.model), np.vstack(self.counted)
        assert pca.n_samples_seen_ == len(rows)
        assert_exact(pca, rows)


def test_pipeline(monkeypatch):
    # Tasks of a few rows, so that small files make several waves.
    monkeypatch.setattr(cuts.Cuts, "of", lambda source, *_, **__: cuts.Cuts(source, 16, 4))
    run_state_machine_as_test(
        Pipeline,
        settings=settings(max_examples=settings().max_examples // 3, stateful_step_count=14),
    )
