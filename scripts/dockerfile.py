"""Runs a Dockerfile's steps without Docker, in a folder that stands for the image's root."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

REPOSITORY = Path(__file__).parents[1]
OWN_PATHS = re.compile(r"(?<![\w/.])/(?:src|opt/paddock|var/lib/paddock)\b")
# How this machine reaches its package index. Nothing else of its environment is passed on.
INHERITED = re.compile(r"PIP_.*|UV_(DEFAULT_INDEX|INDEX)|SSL_CERT_.*|(?i:\w+_proxy)")


class BuildError(Exception):
    pass


def instructions(dockerfile: Path) -> list[tuple[str, str]]:
    """Each instruction's keyword and its arguments."""
    lines = [line for line in dockerfile.read_text().splitlines() if not line.startswith("#")]
    joined = re.sub(r"\s*\\\n\s*", " ", "\n".join(lines))
    parts = (line.partition(" ") for line in joined.splitlines() if line)
    return [(keyword, arguments) for keyword, _, arguments in parts]


def copy_context(target: Path) -> None:
    """Copy what .dockerignore lets through. It excludes everything, and then names exceptions."""
    target.mkdir(parents=True)
    rules = (REPOSITORY / ".dockerignore").read_text().split()
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        if (REPOSITORY / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(REPOSITORY / name, target / name, symlinks=True, ignore=ignore)
        else:
            shutil.copy(REPOSITORY / name, target)


@dataclass
class Image:
    """Its base is a new virtual environment of `python`, with the base's tools and variables."""

    root: Path
    python: str
    build_args: Mapping[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    command: list[str] = field(default_factory=list)
    workdir: Path | None = None

    def build(self, dockerfile: Path) -> None:
        declared: dict[str, str] = {}
        for keyword, written in instructions(dockerfile):
            print(f"{keyword} {written}", flush=True)
            arguments = OWN_PATHS.sub(lambda path: f"{self.root}{path[0]}", written)
            match keyword, shlex.split(arguments):
                case "FROM", [base]:
                    self._start_from(base)
                case "ARG", [assignment]:
                    name, _, default = assignment.partition("=")
                    declared[name] = self.build_args.get(name, default)
                case "ENV", assignments:
                    expanded = (Template(each).substitute(self.environment) for each in assignments)
                    self.environment |= dict(each.split("=", 1) for each in list(expanded))
                case "COPY", [".", target] if Path(target).is_relative_to(self.root):
                    copy_context(Path(target))
                case ("RUN", ["useradd", *_]) | ("USER" | "ENTRYPOINT", _):
                    print("  not run: it needs a real image", flush=True)
                case "RUN", words:
                    self._check_paths(words)
                    self.run("/bin/sh", "-c", arguments, **declared)
                case "WORKDIR", [folder] if Path(folder).is_relative_to(self.root):
                    self.workdir = Path(folder)
                    self.workdir.mkdir(parents=True)
                    self.environment["HOME"] = folder
                case "CMD", _:
                    self.command = json.loads(arguments)
                case _:
                    raise BuildError(f"{Path(__file__).name} cannot run this {keyword}.")

    def run(self, *command: str | Path, **variables: str) -> None:
        folder = self.workdir or self.root
        if subprocess.call(command, env=self.environment | variables, cwd=folder):
            raise BuildError(f"This failed: {shlex.join(map(str, command))}")

    def _check_paths(self, words: list[str]) -> None:
        for word in words:
            if word.startswith("/") and not Path(word).is_relative_to(self.root):
                raise BuildError(f"{word} would be this machine's own. Add it to OWN_PATHS.")

    def _start_from(self, base: str) -> None:
        (self.root / "tmp").mkdir(parents=True)
        (self.root / "bin").mkdir()  # `uv venv` passes over the Python of a virtual environment.
        (self.root / "bin/python3").symlink_to(Path(self.python).resolve())
        inherited = {name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)}
        self.environment = inherited | {
            "PATH": f"{self.root}/base/bin:{self.root}/bin:/usr/bin:/bin",
            "HOME": str(self.root),
            "TMPDIR": str(self.root / "tmp"),
            "CC": "false",  # The small image has no compiler, so every dependency needs a wheel.
        }
        self.run(self.python, "-m", "venv", self.root / "base")
        if base.startswith("vllm/vllm-openai:"):
            self._add_vllm_base()
        elif not base.startswith("python:"):
            raise BuildError(f"{Path(__file__).name} does not know what {base} holds.")

    def _add_vllm_base(self) -> None:
        """What affects our steps in the stage `vllm-runtime-base` of vLLM 0.35.0's Dockerfile."""
        self.run("python3", "-m", "pip", "install", "--quiet", "--no-cache-dir", "uv")
        overrides = self.root / "uv-overrides.txt"
        overrides.write_text("nvidia-nccl-cu13==2.31.2\n")
        self.environment |= {
            "UV_HTTP_TIMEOUT": "500",
            "UV_INDEX_STRATEGY": "unsafe-best-match",
            "UV_LINK_MODE": "copy",
            "UV_COMPILE_BYTECODE": "1",
            "UV_OVERRIDE": str(overrides),
        }
