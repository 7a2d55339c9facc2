"""What `helm test` runs: asks each model that the routers serve for one token."""

import json
import os
import ssl
import sys
import urllib.error
import urllib.request
from typing import Any


def call(path: str, body: dict[str, Any] | None = None) -> Any:
    headers = {"Content-Type": "application/json"}
    if keys := os.environ.get("KEYS", "").split():
        headers["Authorization"] = f"Bearer {keys[0]}"
    url = f"{os.environ['SCHEME']}://{os.environ['ADDRESS']}{path}"
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
    context = ssl._create_unverified_context()  # the certificate has the public name, not this one
    try:
        with urllib.request.urlopen(request, timeout=120, context=context) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        advice = " Set router.testKeySecret." if error.code == 401 else ""
        sys.exit(f"{url} answered {error.code}: {error.read().decode()}{advice}")
    except OSError as error:
        sys.exit(f"{url} did not answer: {error}")


def main() -> None:
    models = [model["id"] for model in call("/v1/models")["data"] if model["replicas"]]
    if not models:
        sys.exit("The routers answer, but no worker has loaded a model.")
    for model in models:
        call("/v1/completions", {"model": model, "prompt": "Hello", "max_tokens": 1})
        print(f"{model} answers.")


main()
