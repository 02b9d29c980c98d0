"""The AsyncAPI document against its golden examples, and our types against both."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from tender import BadMessage, codec, messages

PROJECT = Path(__file__).parents[1]
DOCUMENT = json.loads((PROJECT / "../../docs/asyncapi.json").read_text())
SCHEMAS = DOCUMENT["components"]["schemas"]
MESSAGES = [
    (channel, message)
    for channel, it in {**DOCUMENT["channels"], "any": DOCUMENT["components"]}.items()
    for message in it["messages"].values()
]
EXAMPLES = [
    pytest.param(message["payload"], example["payload"], id=channel)
    for channel, message in MESSAGES
    for example in message.get("examples", [])
]


def validate(schema, value):
    root = {"allOf": [schema], "components": DOCUMENT["components"]}
    jsonschema.Draft7Validator(root).validate(value)


def assert_holds(read, written):
    """Every value of the JSON is in the message."""
    if isinstance(written, dict):
        for key, value in written.items():
            assert_holds(read[key] if type(read) is dict else getattr(read, key), value)
    elif isinstance(written, list):
        for pair in zip(read, written, strict=True):
            assert_holds(*pair)
    else:
        assert json.loads(codec.encode(read)) == written


def test_the_messages_are_current():
    generate = [sys.executable, PROJECT / "generate_messages.py"]
    is_current = (
        subprocess.check_output(generate) == Path(messages.__file__).read_bytes()
    )
    assert is_current, "messages.py is stale: run clients/regenerate"


def test_the_document_holds_every_golden_example_and_no_broken_reference():
    golden = (PROJECT / "../../bus-schema/tests/schema/golden").glob("*.json")
    assert len(EXAMPLES) == sum(len(json.loads(it.read_text())) for it in golden)
    for schema in SCHEMAS.values():
        jsonschema.Draft7Validator.check_schema(schema)
    for rest in json.dumps(DOCUMENT).split('"$ref": "#/')[1:]:
        target = DOCUMENT
        for step in rest.split('"')[0].split("/"):
            target = target[step]


@pytest.mark.parametrize(("schema", "example"), EXAMPLES)
def test_a_golden_example_fits_its_schema_and_our_type(schema, example):
    validate(schema, example)
    name = schema.get("allOf", [schema])[0]["$ref"].rsplit("/", 1)[1]
    read = codec.decode(getattr(messages, name), example)
    assert_holds(read, {key: it for key, it in example.items() if key != "warnings"})
    written = json.loads(codec.encode(read))
    validate(schema, written)
    assert codec.decode(type(read), written) == read


@pytest.mark.parametrize(
    "want", [{"id": "w"}, {"id": "w", "resources": {"cpus": "1"}}, {"resources": {}}]
)
def test_the_schemas_and_the_types_refuse_what_is_wrong(want):
    with pytest.raises(jsonschema.ValidationError):
        validate(SCHEMAS["Want"], want)
    with pytest.raises(BadMessage):
        codec.decode(messages.Want, want)


def test_what_a_later_release_adds_is_ignored():
    update = {"task": "t", "version": 1, "state": "paused", "final": False, "new": 1}
    envelope = {"session": 1, "seq": 2, "event": {"updates": [update], "novelty": []}}
    validate(SCHEMAS["Envelope"], envelope)
    assert codec.decode(messages.Envelope, envelope).event.updates[0].state == "paused"


def test_unset_fields_are_not_sent_and_a_password_is_not_shown():
    job = messages.JobSpec(command=["x"], resources=messages.Resources(cpus=1))
    assert json.loads(codec.encode(job)) == {"command": ["x"], "resources": {"cpus": 1}}
    assert "hush" not in repr(messages.RegistryAuth(username="ann", password="hush"))
