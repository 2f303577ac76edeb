"""What people write: plans, their locks, and a site's files."""
