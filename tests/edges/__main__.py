"""Run the limit tests, which are in the files at_*.py. Arguments go to pytest.

pytest does not collect those names by itself, which keeps these slow tests out of `make test`.
"""

import sys
from pathlib import Path

import pytest

files = sorted(map(str, Path(__file__).parent.glob("at_*.py")))
sys.exit(pytest.main([*files, "--quiet", *sys.argv[1:]]))
