"""`explain`: running a program one operation at a time, to find where a NaN or inf began."""
