"""Try every file here. Arguments go to pytest. Their names keep them out of `make test`."""

import sys
from pathlib import Path

import pytest

files = sorted(map(str, Path(__file__).parent.glob("at_*.py")))
sys.exit(pytest.main([*files, "--quiet", *sys.argv[1:]]))
