from tests.support.in_process import seeded_home, site  # noqa: F401
