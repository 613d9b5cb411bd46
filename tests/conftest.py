import gc

from hypothesis import HealthCheck, settings

gc.set_threshold(100_000)  # the compiler leaves millions of objects, which each collection visits

_SEEDED = {"derandomize": True, "deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("brief", max_examples=15, **_SEEDED)
settings.register_profile("quick", max_examples=40, **_SEEDED)
settings.register_profile("thorough", max_examples=150, **_SEEDED)
settings.load_profile("quick")
