"""Memory budgets: for one loop (`memory=` on `scan` and `smap`), and for a whole step."""
