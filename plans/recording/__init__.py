"""The journal, and the actions that are recorded in it before they happen."""
