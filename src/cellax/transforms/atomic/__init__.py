"""`atomic`: its verdict, the check that decides it, and undoing a refused call."""
