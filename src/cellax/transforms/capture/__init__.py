"""`capture` and `patch`: seeing and changing what the modules of a model return."""
