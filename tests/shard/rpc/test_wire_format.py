"""What programs that were built against an earlier release rely on."""

import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from tokenloom_proto.tgi import generate_pb2
from tokenloom_proto.v1 import shard_pb2

RECORD = Path(__file__).with_name("wire_format.txt")


def facts_of(file):
    """A line for each field, enum value and call. Names count too: JSON and generated code use them."""

    def within(scope, messages, enums):
        for enum in enums:
            yield from (f"{scope}.{enum.name} {value.number} {value.name}" for value in enum.value)
        for message in messages:
            for field in message.field:
                kind = field.type_name or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
                label = "repeated " if field.label == Field.LABEL_REPEATED else "optional " * field.proto3_optional
                if field.HasField("oneof_index") and not field.proto3_optional:
                    label = f"oneof {message.oneof_decl[field.oneof_index].name} "
                yield f"{scope}.{message.name} {field.number} {field.name} {label}{kind}"
            yield from within(f"{scope}.{message.name}", message.nested_type, message.enum_type)

    yield from (f"{file.package} option {option.name} {value}" for option, value in file.options.ListFields())
    for service in file.service:
        for call in service.method:
            takes = "stream " * call.client_streaming + call.input_type
            gives = "stream " * call.server_streaming + call.output_type
            yield f"{file.package}.{service.name}/{call.name} {takes} -> {gives}"
    yield from within(file.package, file.message_type, file.enum_type)


def files():
    return [FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb) for module in (shard_pb2, generate_pb2)]


def broken_by(files):
    return set(RECORD.read_text().splitlines()) - {fact for file in files for fact in facts_of(file)}


def unrecorded():
    recorded = set(RECORD.read_text().splitlines())
    return [fact for file in files() for fact in facts_of(file) if fact not in recorded]


def test_the_wire_format_only_grows():
    assert not broken_by(files()), "this change breaks existing clients"
    assert not unrecorded(), f"record the additions: python -m {__name__}"


@pytest.mark.parametrize("change", [{"number": 99}, {"type": Field.TYPE_BYTES}, {"label": Field.LABEL_REPEATED}])
def test_a_changed_field_is_noticed(change):
    shard, tgi = files()
    next(message for message in shard.message_type if message.name == "Token").field[0].MergeFrom(Field(**change))
    assert broken_by([shard, tgi]) == {"tokenloom.v1.Token 1 id uint32"}


def test_the_client_imports_without_torch():
    code = "import sys, tokenloom_proto.client; sys.exit(bool({'torch', 'numpy', 'tokenizers'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


if __name__ == "__main__":  # it never removes a line
    RECORD.write_text(RECORD.read_text() + "".join(f"{fact}\n" for fact in unrecorded()))
