"""JSON schemas and regexes, as small recipes: `{"grow": NAME, "n": N, "of": RECIPE}` stands for a large one."""

import json

from hypothesis import strategies as st

SIZES = st.sampled_from([1, 2, 3, 8, 14, 25, 40, 90, 300, 900, 1500, 4000, 20_000])
NUMBERS = st.integers(0, 5) | st.sampled_from(
    [-1, 99, 999, 9999, 10**5, 10**7, 2**31 - 1, 2**63, 10**400, 1e-300, 1e308]
)
NAMES = st.sampled_from(["a", "b", "c d", "", "é", "$ref", "type", 'x"y', "a/b", "<think>", "\n", "\ud800"])
TYPES = st.sampled_from(["string", "integer", "number", "boolean", "null", "array", "object"])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)
REFERENCES = ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/anyOf/0", "#/no", "#a", "a.json", "urn:x", "", "#/%"]

_ATOMS = [*"ab.^$/\n\\([", "[a-z]", "[^a]", r"\d", r"\w", r"\pL", r"\b", "(?i)k", "(?s:.)", r"\1", "(?=a)", "é", ""]
REGEX_GROWTH = {
    "groups": lambda x, n: "(" * n + x + ")*" * n,
    "counts": lambda x, n: "(" * min(n, 40) + x + "){9}" * min(n, 40),
    "count": lambda x, n: f"({x}){{{n * n}}}",
    "up_to": lambda x, n: f"({x}){{0,{n * n}}}",
    "late": lambda x, n: f"[ab]c(({x}){{{n}}}){{{n}}}",
    "long": lambda x, n: f"({x})?" * n,
    "branches": lambda x, n: "|".join(f"{i}{x}" for i in range(n)),
    "states": lambda x, n: f"(.|{x})*a.{{{n}}}",
}


def _grown(growth, inner):
    return st.fixed_dictionaries({"grow": st.sampled_from(list(growth)), "n": SIZES, "of": inner})


_regexes = st.recursive(
    st.sampled_from(_ATOMS),
    lambda inner: st.builds(str.format, st.sampled_from(["{}{}", "({}|{})", "({})*{}", "({})+{}?"]), inner, inner),
    max_leaves=4,
)
REGEXES = _regexes | _grown(REGEX_GROWTH, _regexes)


def _chain(link):
    """`n` definitions, each of which is `link` of a reference to the next."""

    def grow(last, n):
        definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}, i) for i in range(n)}
        return {"$defs": definitions | {f"d{n}": last}, "$ref": "#/$defs/d0"}

    return grow


def _nest(link):
    def grow(schema, n):
        for i in range(min(n, 300)):
            schema = link(schema, i)
        return schema

    return grow


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


_LINKS = {
    "objects": lambda x, i: _object(a=x),
    "optional": lambda x, i: {"type": "object", "properties": {"a": x}},
    "arrays": lambda x, i: {"type": "array", "items": x, "minItems": 3},
    "unions": lambda x, i: {"anyOf": [x, {"const": i}]},
    "allOf": lambda x, i: {"allOf": [x, {"anyOf": [_object(**{f"p{i}": {}}), _object(**{f"q{i}": {}})]}]},
}
_FORKS = {
    "aliases": lambda x, i: x,
    "pairs": lambda x, i: _object(a=x, b=x),
    "forks": lambda x, i: {"anyOf": [x, x | {"title": "t"}, x]},
    "oneOf": lambda x, i: {"oneOf": [_object(a=x), _object(a=x, b=x)]},
    "siblings": lambda x, i: x | {"properties": {"a": x}},
}
GROWTH = {
    **{f"chained {name}": _chain(link) for name, link in (_LINKS | _FORKS).items()},
    **{f"nested {name}": _nest(link) for name, link in _LINKS.items()},
    "properties": lambda x, n: {"type": "object", "properties": {f"p{i}": x for i in range(n)}},
    "references": lambda x, n: _object(**{f"p{i}": {"items": {"$ref": "#"}, "minItems": i} for i in range(n)}, z=x),
    "enum": lambda x, n: {"enum": [f"value {i}" for i in range(n)]},
    "union": lambda x, n: {"oneOf": [_object(kind={"const": i}, a=x) for i in range(n)]},
    "late": lambda x, n: _object(a={"type": "boolean"}, b={"type": "array", "items": x, "minItems": n}),
    "constant": lambda x, n: {"const": json.loads("[" * min(n, 600) + "]" * min(n, 600))},
}


def _some(kind, **keywords):
    return st.fixed_dictionaries({"type": st.just(kind)}, optional=keywords)


def _compound(inner):
    members, several = st.dictionaries(NAMES, inner, max_size=3), st.lists(inner, max_size=3)
    keywords = ["type", "properties", "required", "items", "enum", "anyOf", "$ref", "$id", "pattern", "minLength"]
    others = ["not", "if", "contains", "propertyNames", "maxLength", "maxItems", "x-guidance", "$defs", "const"]
    return st.one_of(
        _some("object", properties=members, required=st.lists(NAMES, max_size=2), additionalProperties=inner),
        _some("object", patternProperties=st.dictionaries(_regexes, inner, max_size=2), minProperties=NUMBERS),
        _some("array", items=inner, prefixItems=several, minItems=NUMBERS, maxItems=NUMBERS),
        st.dictionaries(st.sampled_from(["anyOf", "oneOf", "allOf"]), several, min_size=1, max_size=2),
        st.builds(lambda a, b, x: {"$defs": {"a": a, "b": b}, "properties": {"a": x}}, inner, inner, inner),
        st.dictionaries(st.sampled_from(keywords + others), VALUES | inner, max_size=2),
    )


_schemas = st.recursive(
    st.one_of(
        st.fixed_dictionaries({"type": TYPES | st.lists(TYPES, max_size=3)}),
        st.fixed_dictionaries({"const": VALUES}) | st.fixed_dictionaries({"enum": st.lists(VALUES, max_size=3)}),
        st.fixed_dictionaries({"$ref": st.sampled_from(REFERENCES)}),
        _some("string", pattern=REGEXES, minLength=NUMBERS, maxLength=NUMBERS),
        _some("string", format=st.sampled_from(["date-time", "email", "uri", "ipv6", "other"]), maxLength=NUMBERS),
        _some("number", minimum=NUMBERS, exclusiveMaximum=NUMBERS, multipleOf=NUMBERS),
        _some("integer", minimum=NUMBERS, maximum=NUMBERS, multipleOf=NUMBERS),
    ),
    _compound,
    max_leaves=5,
)
SCHEMAS = _schemas | _grown(GROWTH, _schemas)


def built(recipe):
    if isinstance(recipe, list):
        return list(map(built, recipe))
    if not isinstance(recipe, dict):
        return recipe
    parts = {key: built(value) for key, value in recipe.items()}
    if "grow" not in parts:
        return parts
    n = max(1, min(parts["n"], 2_000_000 // len(json.dumps(parts["of"]))))  # no server would read gigabytes
    return (REGEX_GROWTH if isinstance(parts["of"], str) else GROWTH)[parts["grow"]](parts["of"], n)
