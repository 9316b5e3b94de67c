"""Runs the code that a model writes, for code_act.py and planner.py."""
