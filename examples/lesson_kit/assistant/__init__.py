"""The long-term memory of assistant.py."""
