"""The faults that break_it.py plays."""
