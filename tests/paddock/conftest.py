from tests.support.in_process import furnished, site  # noqa: F401
