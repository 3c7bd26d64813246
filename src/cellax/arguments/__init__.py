"""The checks of what users pass to public functions."""
