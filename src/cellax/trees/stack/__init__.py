"""`Stack`, the columns of cells that it is made of, and views of its rows."""
