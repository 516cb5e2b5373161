"""What an input stores in place of a value: marker numbers, and chunks that were never written."""

from streampca.sources.input import Input, Reading


def with_gaps_marked(one: Input, reading: Reading) -> Input:
    return one
