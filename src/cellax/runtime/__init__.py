"""Running a program: read the cells, call it, and write the results back."""
