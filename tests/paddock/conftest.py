from tests.support.browser import chromium, complaints, open_page  # noqa: F401
from tests.support.browser_console import console, visit  # noqa: F401
from tests.support.chats import replica  # noqa: F401
from tests.support.console import context  # noqa: F401
from tests.support.in_process import seeded_home, site  # noqa: F401
