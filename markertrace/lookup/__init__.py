"""`markertrace show`: finds one request in large logs, has the analyzer judge it, and says what happened."""
