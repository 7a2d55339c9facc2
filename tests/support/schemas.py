"""Varied JSON schemas, between them using every keyword that structured output enforces."""

STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def array(items, **more):
    return {"type": "array", "items": items, **more}


SCHEMAS = {
    "any value": {},
    "any object": {"type": "object"},
    "string": STRING,
    "null or boolean": {"type": ["null", "boolean"]},
    "number": {"type": "number"},
    "integer range": INTEGER | {"minimum": -17, "maximum": 1203},
    "open integer range": INTEGER | {"exclusiveMinimum": 5, "exclusiveMaximum": 8},
    "int64": INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1},
    "number range": {"type": "number", "minimum": -0.25, "maximum": 2.5},
    "multiple": INTEGER | {"multipleOf": 7, "minimum": 1, "maximum": 9999},
    "length": STRING | {"minLength": 3, "maxLength": 7},
    "pattern": STRING | {"pattern": r"^[A-Z]{2}-\d{3}$"},
    "unanchored pattern": STRING | {"pattern": "ab+c", "maxLength": 8},
    "escapes": STRING | {"pattern": '^["\\\\\n\t/]{4}$'},
    "beyond ASCII": STRING | {"pattern": "^[α-ω一-十]{2}🙂$"},
    "date": STRING | {"format": "date"},
    "date-time": STRING | {"format": "date-time"},
    "email": STRING | {"format": "email", "maxLength": 24},
    "ipv4": STRING | {"format": "ipv4"},
    "uuid": STRING | {"format": "uuid"},
    "mixed enum": {"enum": ["red", "rouge é", 1, 2.5, None, True, [1], {"a": "b"}]},
    "const": {"const": {"quote": 'say "hi"\n', "list": [1, None]}},
    "person": record(name=STRING, age=INTEGER | {"minimum": 0}, member=BOOLEAN),
    "odd keys": record(**{"": BOOLEAN, 'a "b"': BOOLEAN, "ключ/~": BOOLEAN}),
    "optional keys": record(a=INTEGER, b=STRING, c=BOOLEAN) | {"required": ["b"]},
    "counted keys": record(a=BOOLEAN, b=BOOLEAN) | {"required": ["a"], "maxProperties": 2},
    "extra keys": record(id=INTEGER) | {"additionalProperties": BOOLEAN},
    "map": {"type": "object", "additionalProperties": INTEGER, "minProperties": 1},
    "patterned keys": record() | {"patternProperties": {"^x[0-9]$": BOOLEAN}},
    "counted array": array(INTEGER, minItems=2, maxItems=4),
    "tuple": array(False, prefixItems=[STRING, INTEGER, BOOLEAN], minItems=3),
    "matrix": array(array({"enum": [0, 1]}, minItems=2, maxItems=2), minItems=2, maxItems=3),
    "nested": record(a=record(b=array(record(c=STRING), minItems=1, maxItems=2))),
    "anyOf": {"anyOf": [record(ok=BOOLEAN), array(STRING, minItems=1), {"type": "null"}]},
    "allOf": {"allOf": [INTEGER, {"minimum": 10}, {"maximum": 99}, {"multipleOf": 3}]},
    "tagged oneOf": {
        "oneOf": [
            record(kind={"const": "cat"}, lives=INTEGER),
            record(kind={"const": "dog"}, good=BOOLEAN),
        ]
    },
    "references": record(home={"$ref": "#/$defs/place"}, work={"$ref": "#/$defs/place"})
    | {"$defs": {"place": record(zip=STRING | {"pattern": "^[0-9]{5}$"})}},
    "recursive": record(leaf=BOOLEAN, children=array({"$ref": "#"}, maxItems=2)),
}
