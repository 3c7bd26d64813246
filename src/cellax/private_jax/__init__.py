"""Every use of a private part of JAX, and a check that each behaves as we expect."""
