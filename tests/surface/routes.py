"""The HTTP API's routes, parameters and bodies, from its OpenAPI document. Records are pinned by `wire`."""

import importlib.util


def describe():
    if not importlib.util.find_spec("endstop.api"):  # The first release has none.
        return
    from endstop.api import create_app

    document = create_app(token="any").openapi()
    schemas = document["components"]["schemas"]

    def fields(holder):
        schema = holder.get("content", {}).get("application/json", {}).get("schema", {})
        reference = next((each["$ref"] for each in schema.get("anyOf", [schema]) if "$ref" in each), None)
        schema = schemas[reference.rpartition("/")[2]] if reference else schema
        return {name: name in schema.get("required", ()) for name in schema.get("properties", ())}

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"route {method.upper()} {path}"), {}
            given = {
                f"?{each['name']}": each["required"] for each in operation.get("parameters", ()) if each["in"] != "path"
            }
            for name, is_required in (given | fields(operation.get("requestBody", {}))).items():
                yield f"{route} {name}", {"required": True} if is_required else {}
            for status, response in operation["responses"].items():
                if status.startswith("2"):
                    yield f"{route} {status}", {}
                    yield from ((f"{route} {status}.{name}", {}) for name in fields(response))
