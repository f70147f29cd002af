"""Paddock's public surface as lines, one for each thing that a program may rely on."""

import tempfile
from pathlib import Path

import typer.main
import yaml
from fastapi.routing import iter_route_contexts
from prefect.flows import load_flow_from_entrypoint

from blocks.kubernetes.kserve import KServeRuntime
from blocks.s3 import S3Store
from blocks.settings import Settings
from paddock.api.app import create_app
from paddock.cli.main import app as cli
from paddock.client import Client
from services.context import Context
from tests.support.servers import ROOT


def surface():
    with tempfile.TemporaryDirectory() as home:
        context = Context.configured(Settings(home=Path(home)))
        blocks = [*map(type, context.blocks), S3Store, KServeRuntime]
        routes = set(_routes(create_app(context)))
    return {
        *routes,
        *_commands(typer.main.get_command(cli), "paddock"),
        *(f"setting {name}" for name in Settings.model_fields),
        *_flows(),
        *_blocks(blocks),
        *(f"paddock.client.Client.{name}" for name in vars(Client) if not name.startswith("_")),
    }


def _routes(app):
    for route in iter_route_contexts(app.routes):  # The schema leaves out pages and some GETs.
        yield from (f"{method} {route.path}" for method in route.methods or ())
    schema = app.openapi()
    models = schema["components"]["schemas"]

    def fields(shape, owner):
        """By their path and not by their model's name, which no client sees."""
        if reference := shape.get("$ref"):
            yield from fields(models[reference.rpartition("/")[2]], owner)
        for name, inner in shape.get("properties", {}).items():
            yield f"{owner}.{name}"
            yield from fields(inner, f"{owner}.{name}")
        yield from (f"{owner} may be {value}" for value in shape.get("enum", ()))
        parts = [shape.get("items"), shape.get("additionalProperties"), *shape.get("anyOf", ())]
        for inner in parts:
            if isinstance(inner, dict):
                yield from fields(inner, owner)

    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield from (f"{route} takes {each['name']}" for each in operation.get("parameters", ()))
            bodies = {"request": operation.get("requestBody"), **operation["responses"]}
            for kind in ("request", "200"):
                for content in (bodies.get(kind) or {}).get("content", {}).values():
                    yield from fields(content.get("schema", {}), f"{route} {kind}")


def _commands(command, name):
    yield name
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield from (f"{name} argument {number}" for number in range(1, len(arguments) + 1))
    for option in (each for each in command.params if each not in arguments):
        yield from (f"{name} {flag}" for flag in (*option.opts, *option.secondary_opts))
    for child_name, child in getattr(command, "commands", {}).items():
        yield from _commands(child, f"{name} {child_name}")


def _flows():
    for deployment in yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]:
        flow = load_flow_from_entrypoint(deployment["entrypoint"])
        yield f"flow {flow.name} is {deployment['entrypoint']}"
        yield from (f"flow {flow.name} takes {name}" for name in flow.parameters.properties)


def _blocks(blocks):
    for block in blocks:
        name = f"block {block.get_block_type_slug()}"
        yield f"{name} is {block.__module__}.{block.__name__}"
        yield from (f"{name}.{field}" for field in block.model_fields)
