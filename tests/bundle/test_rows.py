import os

import numpy as np
import pytest

from edgellm import EdgellmError
from edgellm.bundle.manifest import StoredTensor
from edgellm.bundle.rows import WeightsReader

ROWS, WIDTH = 262144, 8960  # Gemma 4 E2B's per-layer table, with more than 2**31 values
TABLE = StoredTensor((ROWS, WIDTH), "int8", "rows", 0, ROWS * WIDTH)


@pytest.fixture
def reader(tmp_path):
    """A sparse file in which only row 255999 is set."""
    size = TABLE.scales_offset + ROWS * WIDTH // 16
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(size)
        file.seek(255999 * WIDTH)
        file.write(bytes(range(256)) * 35)
        file.seek(TABLE.scales_offset + 255999 * WIDTH // 16)
        file.write(np.full(280, 0.5, np.float16).tobytes())
    return WeightsReader(tmp_path / "weights.bin")


def test_a_row_past_two_billion_values(reader):
    rows = reader.rows(TABLE, [(255999, 256000), (255998, 255999)])
    assert rows.tolist() == [[(code - 128) / 2 for code in range(256)] * 35, [0] * WIDTH]


def test_a_read_outside_the_table_or_the_file_is_refused(reader, tmp_path):
    with pytest.raises(EdgellmError, match="outside"):
        reader.rows(TABLE, [(ROWS, ROWS + 1)])
    os.truncate(tmp_path / "weights.bin", 100)
    with pytest.raises(EdgellmError, match="cut short"):
        reader.rows(TABLE, [(0, 1)])
