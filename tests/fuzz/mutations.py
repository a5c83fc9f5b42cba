"""Structure-aware mutations, whose results pass a reader's first checks."""

import io
import json
import math
import struct
import zipfile

INTEGERS = [0, 1, 2, 3, 5, 7, 31, 64, 255, 1000, 2**16, 10**6, 2**31 - 1, 2**31, 4 * 10**9, 2**40, 2**63 - 1, 2**64 - 1]
INTEGERS += [-1, -2, -(2**31), -(2**63)]
FLOATS = [0.0, 0.5, 1.0, -1.0, 1e-45, 1e-320, 3e38, 1e308, math.exp(-10), math.inf, -math.inf, math.nan]
STRINGS = ["", "x", "none", "yarn", "\0", "a\nb", "{{ 1 }", "<0xZZ>", "é" * 5000]
BOOLEANS_AND_LISTS = [True, False, [], [0], [1] * 3, [2**40] * 8, [-1] * 8, [0.5] * 8, [True] * 8, ["x"] * 8]
JSON_ONLY_VALUES = [None, {}, {"": []}, [[]], [None], 10**400, "\ud800", "DEEP"]


def mutate_value(rng, value, extra_values=()):
    """Return a mutation of `value`, usually of the same type, since a wrong type is rejected early."""
    if rng.random() < 0.2 or value is None or isinstance(value, bool):
        return rng.choice([*rng.choice([INTEGERS, FLOATS, STRINGS, BOOLEANS_AND_LISTS, extra_values or INTEGERS])])
    if isinstance(value, int):
        return rng.choice(rng.choice([INTEGERS, [value + 1, value - 1, value * 2, value // 2, -value]]))
    if isinstance(value, float | str):
        return rng.choice(FLOATS if isinstance(value, float) else STRINGS)
    if not value:
        return mutate_value(rng, None, extra_values)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    random_draw = rng.random()
    if random_draw < 0.1:
        del value[key]
    elif random_draw < 0.2 and isinstance(value, list):
        value = rng.choice([value[:key], value + value, value[::-1]])
    else:
        value[key] = mutate_value(rng, value[key], extra_values)
    return value


def corrupt_bytes(rng, content, offsets):
    """Truncate `content` at one of `offsets`, or overwrite an integer of 1 to 8 bytes there."""
    offset = rng.choice(offsets)
    if rng.random() < 0.15:
        return content[:offset]
    size = rng.choice([1, 2, 4, 4, 8])
    old_value = int.from_bytes(content[offset : offset + size], "little")
    new_value = rng.choice(
        [rng.choice(INTEGERS), old_value + rng.choice([-1, 1]), old_value * 2, rng.getrandbits(8 * size)]
    )
    return content[:offset] + (new_value % 256**size).to_bytes(size, "little") + content[offset + size :]


def encode_gguf_header(metadata, entries):
    """Return a GGUF header, without validating it. Each of `entries` is [name, ne, type id, offset]."""

    def encode_string(value):
        return struct.pack("<Q", len(value.encode())) + value.encode()

    def encode_value(value):
        if isinstance(value, list):
            items = [encode_value(item) for item in value if not isinstance(item, list)]
            value_type = max((value_type for value_type, _ in items), default=5)
            return 9, struct.pack("<IQ", value_type, len(items)) + b"".join(encoded for _, encoded in items)
        if isinstance(value, str):
            return 8, encode_string(value)
        if isinstance(value, bool | float):
            return (7, bytes([value])) if isinstance(value, bool) else (12, struct.pack("<d", value))
        return 10 + (value < 2**63), struct.pack("<Q", value % 2**64)

    parts = [b"GGUF", struct.pack("<IQQ", 3, len(entries), len(metadata))]
    for key, value in metadata.items():
        value_type, encoded = encode_value(value)
        parts += [encode_string(key), struct.pack("<I", value_type), encoded]
    for name, ne, type_id, offset in entries:
        parts += [
            encode_string(name),
            struct.pack(f"<I{len(ne)}QIQ", len(ne), *(n % 2**64 for n in ne), type_id, offset),
        ]
    header = b"".join(parts)
    return header + bytes(-len(header) % 32)


def read_zip_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def encode_json(value):
    return json.dumps(value).replace('"DEEP"', "[" * 10**5 + "]" * 10**5).encode()


def create_fuzzed_zip(rng, members, compressions):
    """Return a ZIP archive with valid checksums, and sometimes with a corrupt member or corrupt headers."""
    random_draw = rng.random()
    name = rng.choice(list(members))
    if random_draw < 0.02:
        del members[name]
    elif random_draw < 0.15 and members[name]:
        members[name] = corrupt_bytes(rng, members[name], range(len(members[name])))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", rng.choice(compressions)) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, archive.compression)
    content = buffer.getvalue()
    if random_draw > 0.85:
        header_offsets = [
            offset for info in archive.infolist() for offset in range(info.header_offset, info.header_offset + 60)
        ]
        return corrupt_bytes(rng, content, [*header_offsets, *range(archive.start_dir, len(content))])
    return content
