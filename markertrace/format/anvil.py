"""The older format, which the tracer of fakoli/anvil-serving writes. markertrace only reads it."""

ANVIL = "marker-trace/v1"
ANVIL_SENTINEL = b"ANVIL_MARKER_TRACE "
#: The format does not say how many ranks a server has.
DEFAULT_RANKS = (0, 1)
