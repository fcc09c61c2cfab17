"""Inputs on which a peer's rounding or eps shows. verl 0.9.1's and TRL 1.16.0's own functions gave the values."""

from pathlib import Path

import pytest

from tests.test_peer_vectors import records_in, reproduce


@pytest.mark.parametrize(("record", "inputs"), records_in(Path(__file__).with_name("edges.json")))
def test_reproduces_the_peer_at_an_edge(record, inputs, tmp_path):
    reproduce(record, inputs, tmp_path)
