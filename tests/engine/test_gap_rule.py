"""`missing` can change for as long as it has made no difference."""

from pathlib import Path

import numpy as np
import pytest
from support import assert_exact, make_data, write_h5

from streampca import StreamingPCA, load

X = make_data(200)
X[150, 2] = np.nan
COMPLETED = {"drop": np.delete(X, 150, 0), "mean": np.where(np.isnan(X), np.nanmean(X, 0), X)}


@pytest.mark.parametrize(("rule", "other"), [("drop", "mean"), ("mean", "drop")])
def test_the_first_gap_can_be_met_as_its_error_says(cli, rule, other):
    cli.json("update", "m.h5", write_h5("0.h5", X[:100]), "-k", 3)
    assert "--missing" in cli.error("update", "m.h5", write_h5("1.h5", X[100:]))
    cli.json("update", "m.h5", "1.h5", "--missing", rule)
    assert_exact(load("m.h5"), COMPLETED[rule])
    before = Path("m.h5").read_bytes()
    assert "already met gaps" in cli.error("update", "m.h5", "1.h5", "--missing", other)
    assert Path("m.h5").read_bytes() == before


@pytest.mark.parametrize("first", ["error", "drop"])
def test_the_rule_is_kept_when_no_rows_come_with_it(cli, first):
    earlier = cli.json("update", "m.h5", write_h5("0.h5", X[:100]), "-k", 3, "--missing", first)
    assert (
        cli.json("update", "m.h5", "0.h5", "--missing", "mean")["model_id"] == earlier["model_id"]
    )
    cli.json("update", "m.h5", write_h5("1.h5", X[100:]))
    assert_exact(load("m.h5"), COMPLETED["mean"])


def test_an_estimator_takes_a_new_rule_at_its_first_gap():
    pca = StreamingPCA(3).partial_fit(X[:100]).set_params(missing="drop").partial_fit(X[100:])
    assert_exact(pca, COMPLETED["drop"])
