"""Every figure is a ratio of two things measured in one run. docs/reference/performance.md holds the results."""
