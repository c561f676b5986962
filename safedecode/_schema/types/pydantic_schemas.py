"""pydantic's JSON Schema for a type, with patterns where pydantic checks a string but does not say how."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

_DECIMAL = r"^-?\d+(\.\d+)?$"
_HOST = r"(localhost|([a-zA-Z0-9-]+\.)+[a-zA-Z]+|127\.0\.0\.1)(:\d{1,4})?([/?#]|$)"


class WithStringPatterns(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        written = super().decimal_schema(schema)
        limited = schema.keys() & {"gt", "ge", "lt", "le", "multiple_of"}  # a pattern cannot say these
        number, text = written["anyOf"]
        return number if limited else {"anyOf": [number, {"pattern": _DECIMAL, **text}]}

    def url_schema(self, schema: Any) -> dict[str, Any]:
        schemes = "|".join(scheme.replace("+", r"\+") for scheme in schema.get("allowed_schemes") or ())
        pattern = {"pattern": f"^({schemes})://{_HOST}"} if schemes.startswith(("http", "ws", "ftp")) else {}
        return {**super().url_schema(schema), **pattern}

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        whole_keys = schema.get("keys_schema", {}).get("type") == "int"
        names = {"propertyNames": {"pattern": "^-?[0-9]+$"}} if whole_keys else {}
        return {**super().dict_schema(schema), **names}
