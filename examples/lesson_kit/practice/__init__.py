"""The tasks of practice.py, each with its made-up data and its checker."""
