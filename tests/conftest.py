import json
import os
from dataclasses import dataclass
from pathlib import Path

# Before netCDF4, which would give h5py a Blosc filter that was built for another HDF5.
import hdf5plugin  # noqa: F401
import pytest
from hypothesis import HealthCheck, settings

from streampca.cli import run

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=1500, derandomize=False
)
settings.load_profile("quick")


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class CommandLine:
    """Runs commands in this process, which is much quicker than starting another."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        self._capsys.readouterr()
        status = run(list(map(str, arguments)))
        return Outcome(status, *self._capsys.readouterr())

    def json(self, *arguments):
        """The summary of a command that must succeed."""
        outcome = self(*arguments, "--json", "--debug")
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)

    def error(self, *arguments, status=2):
        """The message of a command that must fail."""
        outcome = self(*arguments)
        assert (outcome.status, outcome.out) == (status, ""), outcome
        assert "Traceback" not in outcome.err
        return outcome.err


@pytest.fixture
def cli(capsys):
    return CommandLine(capsys)


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def sample_files():
    if "STREAMPCA_SAMPLE_FILES" not in os.environ:
        pytest.skip("STREAMPCA_SAMPLE_FILES is not set")
    return Path(os.environ["STREAMPCA_SAMPLE_FILES"])
