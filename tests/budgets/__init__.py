"""Random loops and maps with `memory=`, against XLA's figure for the step that is really run."""
