"""Shows a receipt as one HTML page."""
