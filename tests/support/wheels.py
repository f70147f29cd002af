"""A tiny wheel named vllm, for the real pip to install without a network."""

import os
from zipfile import ZipFile


def offer_vllm(monkeypatch, folder, version):
    """Make `folder` the only place where pip looks, and put the wheel there."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", folder.as_uri())
    monkeypatch.setattr("blocks.host.vllm_environment.INSTALL_BYTES", 1e6)
    info = f"vllm-{version}.dist-info"
    files = {
        "vllm.py": f"def main():\n    print({version!r})\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[console_scripts]\nvllm = vllm:main\n",
        f"{info}/RECORD": "",
    }
    folder.mkdir(exist_ok=True)
    with ZipFile(folder / f"vllm-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
