"""The optional directory of real data sets."""

import os
from pathlib import Path

import pytest

REAL_DATA = Path(os.environ.get("HISTOSLAM_TEST_DATA", "absent"))
requires_real_data = pytest.mark.skipif(not REAL_DATA.is_dir(), reason="HISTOSLAM_TEST_DATA is not set")
