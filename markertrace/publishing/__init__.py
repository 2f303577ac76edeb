"""Makes a public copy of a bundle. `publish.py` lists the steps."""
