"""Runs an image's install steps without Docker, and checks the environment that they leave.

It needs only the standard library. Run it with the Python of the images:

    python3.14 scripts/check_image.py deploy/Dockerfile.cpu --test tests/domain
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from dockerfile import REPOSITORY, BuildError, Image

IMPORT_EVERYTHING = """
import importlib, importlib.metadata
for file in importlib.metadata.files("paddock"):
    if file.suffix == ".py" and file.stem != "__main__" and "migrations" not in file.parts:
        importlib.import_module(".".join(file.with_suffix("").parts).removesuffix(".__init__"))
"""
CHECK_VERSIONS = """
import platform, sys, torch
python, build = sys.argv[1:]
print(f"Python {platform.python_version()}, torch {torch.__version__}")
if (platform.python_version(), "cuda" if torch.version.cuda else "cpu") != (python, build):
    sys.exit(f"Expected Python {python} and torch's {build} build.")
"""


def check(image: Image, torch_build: str) -> None:
    environment = image.root / "opt/paddock"
    image.run("python", "-c", CHECK_VERSIONS, platform.python_version(), torch_build)
    image.run(*image.command)
    image.run("prefect", "--version")
    image.run("python", "-c", IMPORT_EVERYTHING)
    image.run(image.root / "base/bin/pip", "--python", environment / "bin/python", "check")
    size = sum(path.lstat().st_size for path in environment.rglob("*"))
    print(f"The environment takes {size / 1e9:.2f} GB.", flush=True)


def test(image: Image, arguments: list[str]) -> int:
    """Run the tests in a copy of the checkout, whose .venv is the image's environment."""
    checkout = image.root / "checkout"
    ignore = shutil.ignore_patterns(".venv*", ".git", ".*_cache", "__pycache__")
    shutil.copytree(REPOSITORY, checkout, symlinks=True, ignore=ignore)
    (checkout / ".venv").symlink_to(image.root / "opt/paddock")
    image.run("python", "-m", "ensurepip", "--default-pip")
    image.run(checkout / "scripts/setup", "dev")
    programs = image.root / "opt/paddock/bin"
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    return subprocess.call([programs / "pytest", *arguments], env=environment, cwd=checkout)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dockerfile", type=Path)
    parser.add_argument("--build-arg", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="build in this new folder")
    parser.add_argument("--test", nargs=argparse.REMAINDER, help="pass the rest to pytest")
    args = parser.parse_args()
    if not args.dockerfile.is_file():
        parser.error(f"there is no file {args.dockerfile}")
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists: choose a new folder")
    if not all("=" in each for each in args.build_arg):
        parser.error("write --build-arg NAME=VALUE")

    with ExitStack() as stack:
        root = args.keep or stack.enter_context(tempfile.TemporaryDirectory(prefix="image-"))
        build_args = dict(each.split("=", 1) for each in args.build_arg)
        image = Image(Path(root).resolve(), sys.executable, build_args)
        try:
            image.build(args.dockerfile)
            check(image, "cpu" if args.dockerfile.suffix == ".cpu" else "cuda")
            if args.test is not None:
                sys.exit(test(image, args.test))
        except BuildError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
