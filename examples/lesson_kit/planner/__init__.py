"""Plans and their typed variables, for planner.py."""
