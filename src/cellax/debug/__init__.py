"""Looking inside a step."""
