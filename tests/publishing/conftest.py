from tests.plans.rig import rig

__all__ = ["rig"]
