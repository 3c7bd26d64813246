"""What each release fixed for good: its signatures, its files and its pickles.

A folder that is named after a release's commit holds what `record.py` wrote with that release.
"""
