"""The benchmarks, in a folder for each subject. docs/benchmarks.md lists their commands."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
