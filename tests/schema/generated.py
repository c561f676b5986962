"""Seeded random schemas, over every keyword that the engine enforces or warns of."""

NAMES = ["a", "b", "id", "name", "name2", "é", 'q"t', "a/b", "", "long_property_name"]
SCALARS = [None, True, False, 0, 1, 10, -3, 2.5, 10**20, "", "a", "ab", "b", "née", "x\ny", "日本", "a b c d e"]
PATTERNS = [
    r"^[a-z]+z$",
    r"^\d{3}-\d{2}$",
    r"abc",
    r"^(foo|ba[rz]+)(/\w+)*$",
    r"^[ab]$",
    r"^[^a-y]{2,5}$",
    r'^\\"\n$',
    r"^[é-ü]+\.txt$",
    r"^\S+ \S+$",
    r"(?i)^yes|no$",
    r"^(?!a)\w+$",
]
FORMATS = ["date", "time", "date-time", "email", "uuid", "ipv4", "ipv6", "uri", "hostname", "duration", "odd"]
BOUNDS = [-1000, -1.5, -0.25, 0, 0.001, 0.5, 1, 7, 99.9, 12345, 2**63]


def random_schema(rng):
    schema = _schema(rng, 3)
    return {"$defs": {"again": schema}, "$ref": "#/$defs/again"}


def _schema(rng, depth):
    makers = [_string, _string, _number, _number, _choice, lambda *_: rng.choice([{}, {"type": "boolean"}])]
    if depth:
        makers += [_array, _object, _object, _combined] * depth
    return rng.choice(makers)(rng, depth - 1)


def _some(rng, chance, **keywords):
    return {keyword: value for keyword, value in keywords.items() if rng.random() < chance}


def _string(rng, _):
    lengths = _some(rng, 0.3, minLength=rng.randrange(12), maxLength=rng.randrange(3, 40))
    kind = rng.choice([{}, {}, {"pattern": rng.choice(PATTERNS)}, {"format": rng.choice(FORMATS)}])
    return {"type": "string", **lengths, **kind}


def _number(rng, _):
    low, high = sorted(rng.sample(BOUNDS, 2))
    bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
    step = _some(rng, 0.25, multipleOf=rng.choice([2, 7, 0.25, 0.5, 0.01, 5000]))
    return {"type": rng.choice(["integer", "number"]), **_some(rng, 0.5, **bounds), **step}


def _choice(rng, _):
    values = rng.sample([*SCALARS, [1, "a"], {"a": [None]}], rng.randint(1, 5))
    return {"enum": values} if len(values) > 1 else {"const": values[0]}


def _child(rng, depth):
    return {"$ref": "#/$defs/again"} if rng.random() < 0.08 else _schema(rng, depth)


def _array(rng, depth):
    sizes = _some(rng, 0.4, minItems=rng.randrange(4), maxItems=rng.randrange(2, 6), uniqueItems=True)
    prefix = _some(rng, 0.15, prefixItems=[_schema(rng, depth) for _ in range(rng.randint(1, 2))])
    return {"type": "array", "items": _child(rng, depth), **sizes, **prefix}


def _object(rng, depth):
    names = rng.sample(NAMES, rng.randrange(5))
    rare = _some(
        rng,
        0.12,
        minProperties=rng.randrange(4),
        maxProperties=rng.randrange(1, 5),
        patternProperties={pattern: _schema(rng, 0) for pattern in rng.sample(PATTERNS, rng.randint(1, 2))},
        propertyNames=rng.choice([{"maxLength": 4}, {"pattern": "^[a-z]*$"}, {"enum": ["a", "b", "id"]}]),
        dependentRequired={rng.choice(NAMES): [rng.choice(NAMES)]},
        unevaluatedProperties=False,
    )
    return {
        "type": "object",
        "properties": {name: _child(rng, depth) for name in names},
        "required": [name for name in NAMES if rng.random() < (0.5 if name in names else 0.01)],
        **_some(rng, 0.7, additionalProperties=rng.choice([False, False, _schema(rng, 0)])),
        **rare,
    }


def _combined(rng, depth):
    first, second, third = (_schema(rng, depth) for _ in range(3))
    return rng.choice(
        [
            {"anyOf": [first, second, third]},
            {"oneOf": [first, second, third]},
            {"allOf": [first, {key: value for key, value in second.items() if key != "type"}]},
            {"allOf": [first], "not": second},
            {"if": first, "then": {"not": second}, "else": third},
        ]
    )
