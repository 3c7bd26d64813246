"""For each error or warning that gives advice: the mistake, and the advice followed."""
