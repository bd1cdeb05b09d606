"""A short seeded run of each fuzzer's edits. `make fuzz` is the long, guided one."""

import random

import pytest

from fuzz import readers


@pytest.mark.parametrize("name", readers.READERS)
def test_a_reader_takes_or_refuses_every_edited_file(name, tmp_path):
    accepts, draw = readers.prepared(name, tmp_path), random.Random(name)
    assert {accepts(draw.randbytes(48)) for _ in range(150)} == {True, False}
