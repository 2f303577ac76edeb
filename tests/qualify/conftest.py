from tests.qualify.rig import scripted

__all__ = ["scripted"]
