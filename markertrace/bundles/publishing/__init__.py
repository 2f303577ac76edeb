"""Makes a copy of a bundle that is safe to show to others."""
