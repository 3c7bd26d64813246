"""Random trees go through random operations, beside a reference of plain dicts and Optax."""
