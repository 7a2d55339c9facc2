"""Users may rely on every line of public_surface.txt."""

import warnings
from typing import Annotated, Literal

import pytest
import typer
from google.protobuf import descriptor_pb2, descriptor_pool

from octavo_core.pb import inference_pb2
from scripts import public_surface
from scripts.public_surface import command_facts, proto_facts, python_facts, recorded, surface


def test_nothing_that_users_rely_on_has_gone_or_changed():
    before, now = recorded(), surface()
    assert {fact.split()[0] for fact in before} == {"grpc", "cli", "http", "python"}
    if lost := sorted(before - now):
        advice = "Restore these, or record the break: python scripts/public_surface.py --breaking"
        pytest.fail("\n".join([advice, *lost]), pytrace=False)
    if added := sorted(now - before):
        advice = "Record these additions: python scripts/public_surface.py"
        warnings.warn("\n".join([advice, *added]), stacklevel=1)


def test_the_script_records_a_removal_only_when_told_to(tmp_path, monkeypatch):
    record = tmp_path / "record"
    record.write_text("kept\nremoved\n")
    monkeypatch.setattr(public_surface, "RECORD", record)
    monkeypatch.setattr(public_surface, "surface", lambda: {"kept", "added"})
    monkeypatch.setattr("sys.argv", ["script"])
    with pytest.raises(SystemExit, match="removed"):
        public_surface.main()
    assert record.read_text() == "kept\nremoved\n"
    monkeypatch.setattr("sys.argv", ["script", "--breaking"])
    public_surface.main()
    assert record.read_text() == "added\nkept\n"


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, new=0, *, c=2: 0, False),
        (lambda a, b=1, *, new=0, c=2: 0, False),
        (lambda a, new=0, b=1, *, c=2: 0, True),
        (lambda a, b=1, *, new, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=5, *, c=2: 0, True),
        (lambda renamed, b=1, *, c=2: 0, True),
        (lambda a, b=1: 0, True),
    ],
)
def test_a_signature_loses_a_line_exactly_when_a_call_could_break(changed, breaks):
    before = set(python_facts("f", lambda a, b=1, *, c=2: 0))
    assert bool(before - set(python_facts("f", changed))) == breaks


def flags(kind=Literal["a", "b"], default="a", name="--mode", variable="MODE"):
    def command(mode: Annotated[kind, typer.Option(name, envvar=variable)] = default):
        pass

    app = typer.Typer(add_completion=False)
    app.command()(command)
    return set(command_facts("tool", typer.main.get_command(app)))


def test_a_flag_may_gain_a_choice_but_not_change():
    assert flags() < flags(kind=Literal["a", "b", "c"])
    for change in ({"kind": Literal["a"]}, {"default": "b"}, {"name": "--m"}, {"variable": "M"}):
        assert flags() - flags(**change)


@pytest.mark.parametrize("change", [{"number": 999}, {"name": "other"}, {"type": 12}, {"label": 3}])
def test_a_proto_field_may_not_change(change):
    file = descriptor_pb2.FileDescriptorProto.FromString(inference_pb2.DESCRIPTOR.serialized_pb)
    request = next(each for each in file.message_type if each.name == "GenerateRequest")
    field = next(each for each in request.field if each.name == "model")
    field.MergeFrom(descriptor_pb2.FieldDescriptorProto(**change))
    changed = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    [lost] = set(proto_facts(inference_pb2.DESCRIPTOR)) - set(proto_facts(changed))
    assert lost.startswith("octavo.v1.GenerateRequest.model ")
