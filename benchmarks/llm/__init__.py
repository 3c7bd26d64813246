import sys

from benchmarks import ROOT

sys.path.append(str(ROOT / "examples"))  # The examples import each other by their bare names.
