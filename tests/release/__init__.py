"""What the first release fixed for good: its signatures, its files and its pickles."""
