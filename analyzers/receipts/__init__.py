"""The receipt: its entries, its file and its table."""
