"""The entry point of KServe's downloader image: `storage_initializer.py URI FOLDER...`.

It calls the real `kserve-storage`, which scripts/setup installs where Paddock cannot import it.
"""

import sys
from pathlib import Path

sys.path[0] = str(Path(sys.prefix, "kserve-storage"))

if __name__ == "__main__":
    from kserve_storage import Storage, configure_logging

    configure_logging()
    Storage.download_files(sys.argv[1::2], sys.argv[2::2])
