"""The trace formats: all that the tracer, the analyzer, plans and bundles must agree on."""
