"""`lazy` and `create_sharded`: models whose cells get their first values later."""
