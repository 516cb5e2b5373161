"""An update names the columns in which its rows differ most from the earlier ones."""

import numpy as np
import pandas as pd
import pytest


def table(rows, seed):
    values = np.random.default_rng(seed).standard_normal((rows, 7)) * np.arange(1, 8) + 1e6
    return pd.DataFrame(values, columns=list("abcdefg"))


def updated(cli, old, new, *options):
    old.to_parquet("0.parquet")
    assert cli.json("update", "m.h5", "*.parquet", "-k", 2, *options)["shift"] == []
    new.to_parquet("1.parquet")
    return cli.json("update", "m.h5", "*.parquet")["shift"]


@pytest.mark.parametrize("gaps", [0, 0.2])
def test_shift_agrees_with_pandas(cli, gaps):
    old, new = table(300, 0), table(100, 1)
    new["c"] -= 30
    new["f"] = (new["f"] - 1e6) * 4 + 1e6
    random = np.random.default_rng(2).random
    old, new = (one.mask(random(one.shape) < gaps) for one in (old, new))
    shift = updated(cli, old, new, "--missing", "mean")
    means, spreads = (new.mean() - old.mean()) / old.std(), new.std() / old.std()
    names = list(np.maximum(means.abs(), (spreads - 1).abs()).nlargest(5).index)
    assert [one["column"] for one in shift] == names
    assert names[:2] == ["c", "f"]
    assert [one["mean_shift"] for one in shift] == pytest.approx(list(means[names]), abs=1e-7)
    assert [one["spread_ratio"] for one in shift] == pytest.approx(list(spreads[names]))
    assert cli.json("update", "m.h5", "*.parquet")["shift"] == []


def test_a_constant_column_comes_first_only_if_it_moves(cli):
    shift = updated(cli, table(50, 0).assign(a=0.1, b=0.1), table(1, 1).assign(a=0.1, b=0.2))
    assert shift[0] == {"column": "b", "mean_shift": None, "spread_ratio": None}
    assert "a" not in [one["column"] for one in shift]


def test_the_words_name_the_column(cli):
    table(50, 0).to_parquet("0.parquet")
    cli.json("update", "m.h5", "*.parquet", "-k", 2)
    table(50, 1).assign(d=0.0).to_parquet("1.parquet")
    assert "Furthest from the earlier rows: column 'd'" in cli("update", "m.h5", "*.parquet").out
