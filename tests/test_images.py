"""The Dockerfiles, and the script that runs their steps. The GitHub workflow runs the real ones."""

import subprocess
import sys
from pathlib import Path

import pytest

from domain.deployment.engines import VLLM_VERSION
from scripts.dockerfile import BuildError, Image, instructions
from tests.support.servers import programs

ROOT = Path(__file__).parents[1]
GPU = ROOT / "deploy/Dockerfile"
CPU = ROOT / "deploy/Dockerfile.cpu"


@pytest.mark.cluster
@pytest.mark.parametrize("dockerfile", [GPU, CPU], ids=["gpu", "cpu"])
def test_hadolint_finds_nothing(dockerfile):
    command = [programs() / "hadolint", "--failure-threshold", "style", dockerfile]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_gpu_image_has_the_vllm_that_one_machine_installs():
    assert instructions(GPU)[0] == ("FROM", f"vllm/vllm-openai:v{VLLM_VERSION}")


def test_a_process_finds_the_same_user_and_environment_in_both_images():
    def runtime(dockerfile):
        steps = instructions(dockerfile)
        kept = ("ENV", "USER", "WORKDIR", "CMD")
        return [step for step in steps if step[0] in kept or "useradd" in step[1]]

    assert len(runtime(GPU)) == 5
    assert runtime(CPU) == runtime(GPU)


def build(folder, text, **build_args):
    (folder / "Dockerfile").write_text(text)
    image = Image(folder / "root", sys.executable, build_args)
    image.build(folder / "Dockerfile")
    return image


@pytest.mark.slow
def test_steps_run_under_the_folder_with_only_the_images_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("OF_THE_HOST", "leaked")
    text = """FROM python:3.14-slim
ARG GIVEN=default
ARG LEFT=default
# a comment
COPY . /src
ENV PATH=/opt/paddock/bin:$PATH
RUN echo "$GIVEN $LEFT ${OF_THE_HOST:-clean} ${PATH%%:*}" > /src/seen \\
 && test -f /src/flows/prefect.yaml
"""
    root = build(tmp_path, text, GIVEN="given").root
    assert (root / "src/seen").read_text() == f"given default clean {root}/opt/paddock/bin\n"
    assert (root / "src/constraints.txt").exists()
    assert not (root / "src/tests").exists()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("RUN false", "This failed"),
        ("RUN ls /etc", "/etc would be this machine's own"),
        ("WORKDIR /elsewhere", "cannot run this WORKDIR"),
        ("EXPOSE 80", "cannot run this EXPOSE"),
    ],
)
def test_a_step_that_fails_or_cannot_be_run_ends_the_build(tmp_path, step, message):
    (tmp_path / "root").mkdir()
    with pytest.raises(BuildError, match=message):
        build(tmp_path, step)
