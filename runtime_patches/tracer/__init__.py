"""Records the budget's stores and the commits of one rank."""
