"""Random programs: how they are made, what they mean, and how cellax runs them."""
