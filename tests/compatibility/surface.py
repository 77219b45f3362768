"""Describes the public surface: commands, their JSON, HTTP routes, flows and the Python API.

To record a release, run this on its commit:

    python -m tests.compatibility.surface > tests/compatibility/fixtures/surface-X.Y.json
"""

import dataclasses
import inspect
import io
import json
import re
import shutil
from contextlib import redirect_stdout, suppress
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import httpx
import typer
import yaml

import nibbleflow
from nibbleflow.cli.main import app

# A later release may add to these lists. Every other attribute must stay as it is.
MAY_GROW = {"synonyms", "negates", "choices", "keys", "bases", "labels"}
SGLANG_HEADING = "SGLang's flags that are accepted and change nothing:"
OPENAI_REQUESTS = {
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
}
OPENAI_SPELLINGS = ["max_tokens", "max_completion_tokens", "min_tokens", "seed"]
GATHERED = "sampling"  # where the OpenAI routes' schemas hold the sampling fields; no client sends it


def describe_surface(http, model, scratch):
    """Map each entry's name to its attributes. `http` is a client of an engine that serves on a CPU."""
    entries = [
        *describe_commands(),
        *describe_sglang_flags(),
        *describe_json_output(str(http.base_url), model, scratch),
        *describe_routes(http),
        *describe_replies(http),
        *describe_flows(),
        *describe_exports(),
    ]
    return json.loads(json.dumps(dict(entries)))


def differences(recorded, current):
    """List what was removed or changed since the record."""
    problems = []
    for name, before in recorded.items():
        if name not in current:
            problems.append(f"{name}: removed")
            continue
        after = current[name]
        for attribute in sorted(before.keys() | after.keys()):
            old = before.get(attribute, "(not set)")
            new = after.get(attribute, "(not set)")
            if attribute == "synonyms" and attribute not in before:
                continue
            if attribute in MAY_GROW and attribute in before and attribute in after:
                holds = all(item in new for item in old)
            else:
                holds = old == new
            if not holds:
                problems.append(f"{name}: {attribute} was {old!r}, and is {new!r}")
    return problems


def describe_commands():
    """Describe each command, its arguments by position, and its flags."""
    root = typer.main.get_command(app)
    for name, command in {"nibbleflow": root, **root.commands}.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        flags = [parameter for parameter in command.params if parameter.param_type_name == "option"]
        required = {
            "required_arguments": sum(argument.required for argument in arguments),
            "required_flags": sum(flag.required for flag in flags),
        }
        yield f"command {name}", required
        for position, argument in enumerate(arguments):
            yield f"command {name} argument {position}", _describe_value(argument)
        for flag in flags:
            # An entry for each spelling, so that their order does not matter.
            for spelling in flag.opts:
                yield f"command {name} {spelling}", _describe_flag(flag, spelling)
            for spelling in flag.secondary_opts:
                yield f"command {name} {spelling}", {"negates": sorted(flag.opts)}


def _describe_flag(flag, spelling):
    attributes = _describe_value(flag)
    if flag.is_flag:
        attributes["type"] = "switch"
    if synonyms := sorted(set(flag.opts) - {spelling}):
        attributes["synonyms"] = synonyms
    return attributes


def _describe_value(parameter):
    descriptor = parameter.type_descriptor
    kind = descriptor.annotation
    if get_origin(kind) is list:
        (kind,) = get_args(kind)
    if descriptor.choices:
        attributes = {"type": "choice", "choices": [_plain(choice) for choice in descriptor.choices]}
    else:
        attributes = {"type": "str" if kind is Path else kind.__name__}  # on a command line, a path is text
    if parameter.required:
        attributes["required"] = True
    if parameter.multiple or parameter.nargs == -1:
        attributes["repeats"] = True
    if parameter.default is not None:
        attributes["default"] = _plain(parameter.default)
    if parameter.envvar:
        attributes["envvar"] = parameter.envvar
    return attributes


def _plain(value):
    return value.value if isinstance(value, Enum) else value


def describe_sglang_flags():
    """Describe the flags that `serve --help` lists as accepted, by what `serve` says to each."""
    serve = typer.main.get_command(app).commands["serve"]
    section = _run(serve, "--help").partition(SGLANG_HEADING)[2].partition("\n\n")[0]
    for line in section.strip().splitlines():
        flag, _, values = line.strip().partition(" ")
        try:
            # The unknown flag stops it before anything starts.
            _run(serve, "--model-path", "absent", flag, "--no-such-flag")
        except nibbleflow.NibbleflowError as error:
            message = str(error)
        takes_value = message.startswith(f"{flag} needs a value")
        assert takes_value or message.startswith("--no-such-flag"), message
        attributes = {"type": "str" if takes_value else "switch"}
        if values:
            attributes["choices"] = values.split("|")
        yield f"command serve {flag}", attributes


def _run(command, *arguments):
    """Return what a command prints. It is run without its group, which would redirect this process's log."""
    with redirect_stdout(io.StringIO()) as output, suppress(typer.Exit):
        command.main([str(argument) for argument in arguments], standalone_mode=False)
    return output.getvalue()


def describe_json_output(url, model, scratch):
    """Run the commands that need no Prefect server, and describe what they print under --json."""
    commands = typer.main.get_command(app).commands
    store = ["--store", scratch / "store"]
    force = ["--force", "--reason", "a test", *store]
    questions = ["--dataset=word-problems", "--num-shots=1", "--num-questions=2", "--max-new-tokens=2"]
    recipe = ["--recipe=max", "--calibration-tokens=16", "--device=cpu"]
    printed = {}

    def run(name, *arguments):
        printed[name] = json.loads(_run(commands[name], *arguments, "--json"))
        return printed[name]

    run("fetch", model)
    run("quantize", model, scratch / "nvfp4", *recipe)
    run("verify", scratch / "nvfp4")
    for folder in (model, scratch / "nvfp4"):
        version = run("push", folder, "--name=tiny", *store)["version"]
        run("promote", f"tiny@{version}", *force)
    run("pull", "tiny@production", scratch / "pulled", *store)
    run("rollback", "tiny", *store)
    run("list", *store)
    run("history", "tiny", *store)
    run("gc", "--dry-run", "--keep=0", "--keep-days=0", *store)
    answers = scratch / "answers.json"
    answers.write_text(json.dumps(run("eval", url, *questions, "--fidelity-texts=2")))
    run("compare", answers, answers)
    for name, document in printed.items():
        yield from _describe_keys(f"json {name}", document)


def _describe_keys(name, document):
    """List a document's keys, and those of the records in its lists."""
    yield name, {"keys": sorted(document)}
    for key, value in document.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield f"{name} {key}[]", {"keys": sorted(value[0])}


def describe_routes(http):
    """Describe each route, its query and the fields of its body, from the server's OpenAPI document."""
    document = http.get("/openapi.json").raise_for_status().json()
    definitions = document["components"]["schemas"]
    for path, operations in document["paths"].items():
        first_with_body = {}
        for method, operation in sorted(operations.items()):
            name = f"http {method.upper()} {path}"
            body = operation.get("requestBody")
            attributes = {"body_required": bool(body and body.get("required"))}
            fields = {}
            if body:
                fields = dict(_describe_fields(body["content"]["application/json"]["schema"], definitions))
                first = first_with_body.setdefault(json.dumps(body), name)
                if first != name:
                    attributes["same_body_as"] = first
                    fields = {}
            yield name, attributes
            for parameter in operation.get("parameters", []):
                yield f"{name} {parameter['in']} {parameter['name']}", _describe_schema(parameter["schema"])
            if path in OPENAI_REQUESTS:
                gathered = [field for field in fields if field.startswith(f" body.{GATHERED}")]
                names = [field.rpartition(".")[2] for field in gathered if field.count(".") == 2]
                fields = {field: about for field, about in fields.items() if field not in gathered}
                fields[" sampling fields"] = {"keys": _fields_read(http, path, [*names, *OPENAI_SPELLINGS])}
            for field, about in fields.items():
                yield name + field, about


def _describe_fields(schema, definitions, path=" body"):
    for option in _alternatives(schema, definitions):
        if "items" in option:
            yield from _describe_fields(option["items"], definitions, path)
        if "properties" in option:
            yield f"{path} fields", {"required": sorted(set(option.get("required", [])) - {GATHERED})}
            for name, field in option["properties"].items():
                yield f"{path}.{name}", _describe_schema(field, definitions)
                yield from _describe_fields(field, definitions, f"{path}.{name}")


def _fields_read(http, path, names):
    """List those of the fields that an OpenAI route reads: it ignores others, whatever their value."""
    request = OPENAI_REQUESTS[path]
    http.post(path, json=request | {"unknown": [[]]}).raise_for_status()
    return sorted(name for name in names if http.post(path, json=request | {name: [[]]}).status_code == 400)


def _alternatives(schema, definitions):
    if "$ref" in schema:
        return _alternatives(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        return [option for part in schema["anyOf"] for option in _alternatives(part, definitions)]
    return [schema]


def _type_of(schema, definitions):
    names = set()
    for option in _alternatives(schema, definitions):
        if "items" in option:
            names.add(f"array[{_type_of(option['items'], definitions)}]")
        else:
            names.add(option.get("type", "any"))
    return "|".join(sorted(names))


def _describe_schema(schema, definitions=None):
    attributes = {"type": _type_of(schema, definitions)}
    if choices := [
        value for option in _alternatives(schema, definitions) for value in option.get("enum", [])
    ]:
        attributes["choices"] = choices
    # A nested object's default repeats those of its fields.
    if "default" in schema and not (isinstance(schema["default"], dict) and schema["default"]):
        attributes["default"] = schema["default"]
    return attributes


def describe_replies(http):
    """Describe what the engine says about itself, its metrics, and a reply of /generate."""
    from prometheus_client.parser import text_string_to_metric_families

    for path in ("/get_model_info", "/get_server_info"):
        info = http.get(path).raise_for_status().json()
        yield from _describe_keys(f"reply {path}", info)
        yield from _describe_keys(f"reply {path} execution", info["execution"])
    request = {"text": "a", "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
    reply = http.post("/generate", json=request).raise_for_status().json()
    yield from _describe_keys("reply /generate", reply)
    yield from _describe_keys("reply /generate meta_info", reply["meta_info"])
    for family in text_string_to_metric_families(http.get("/metrics").text):
        yield f"metric {family.name}", {"type": family.type, "labels": sorted(family.samples[0].labels)}


def describe_flows():
    """Describe each deployment of prefect.yaml, and its flow's parameters as Prefect sees them."""
    listing = Path(nibbleflow.__file__).parents[1] / "prefect.yaml"
    for deployment in yaml.safe_load(listing.read_text())["deployments"]:
        module, _, attribute = deployment["entrypoint"].rpartition(".")
        flow = getattr(import_module(module), attribute)
        schema = flow.parameters.model_dump_for_openapi()
        name = f"flow {flow.name}/{deployment['name']}"
        yield name, {"entrypoint": deployment["entrypoint"], "required": sorted(schema.get("required", []))}
        for position, parameter in enumerate(inspect.signature(flow.fn).parameters.values()):
            attributes = _describe_schema(schema["properties"][parameter.name], schema.get("definitions"))
            yield f"{name} {parameter.name}", _describe_kind(parameter, position) | attributes


def _describe_kind(parameter, position):
    if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
        return {"position": position}
    return {"kind": parameter.kind.description}


def describe_exports():
    """Describe what `import nibbleflow` offers."""
    yield "python nibbleflow.__version__", {"type": type(nibbleflow.__version__).__name__}
    for name in nibbleflow.__all__:
        exported = getattr(nibbleflow, name)
        if inspect.isfunction(exported):
            yield from _describe_method(f"python nibbleflow.{name}", exported)
            continue
        yield f"python nibbleflow.{name}", {"bases": [base.__name__ for base in exported.__mro__[1:]]}
    with nibbleflow.EngineClient("http://127.0.0.1:9") as client:  # it connects on first use only
        yield "python EngineClient", {"keys": sorted(key for key in vars(client) if key[0] != "_")}
    for name, method in inspect.getmembers(nibbleflow.EngineClient, inspect.isfunction):
        if name[0] != "_" or name in ("__init__", "__enter__", "__exit__"):
            yield from _describe_method(f"python EngineClient.{name}", method)


def _describe_method(name, method):
    hints = get_type_hints(method)
    parameters = list(inspect.signature(method).parameters.values())[1:]
    named = [entry for entry in parameters if entry.kind not in (entry.VAR_POSITIONAL, entry.VAR_KEYWORD)]
    required = [entry.name for entry in named if entry.default is entry.empty]
    yield name, {"required": required, "returns": _type_name(hints["return"])}
    for position, parameter in enumerate(parameters):
        attributes = _describe_kind(parameter, position)
        hint = hints[parameter.name]
        if get_origin(hint) is Literal:
            attributes["choices"] = get_args(hint)
        else:
            attributes["type"] = _type_name(hint)
        if parameter.default is not parameter.empty:
            attributes["default"] = parameter.default
        label = parameter.name if parameter in named else "*"  # callers never write that name
        yield f"{name}({label})", attributes
    if dataclasses.is_dataclass(hints["return"]):
        for field, hint in get_type_hints(hints["return"]).items():
            yield f"{name}().{field}", {"type": _type_name(hint)}


def _type_name(hint):
    """Name a type without its modules. A dataclass is not exported, so only its fields count."""
    if dataclasses.is_dataclass(hint):
        return "dataclass"
    return re.sub(r"(\w+\.)+", "", inspect.formatannotation(hint))


def main():
    """Print the record of the current code, one entry a line."""
    from tests.conftest import SANDBOX  # importing it turns telemetry off and sets scratch homes
    from tests.support.engine import EngineProcess
    from tests.support.models import write_model

    try:
        model = write_model(SANDBOX / "model", "qwen2")
        with EngineProcess(model, "cpu") as engine:
            engine.wait_until_ready()
            with httpx.Client(base_url=engine.url, timeout=60, trust_env=False) as http:
                surface = describe_surface(http, model, SANDBOX)
    finally:
        shutil.rmtree(SANDBOX)
    lines = [f"{json.dumps(name)}: {json.dumps(attributes)}" for name, attributes in surface.items()]
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
