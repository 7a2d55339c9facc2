"""What `helm test` runs: asks each model that the routers serve for one token, vector or score."""

import json
import os
import ssl
import sys
import urllib.error
import urllib.request
from typing import Any

REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {  # by task
    "generate": ("/v1/completions", {"prompt": "Hello", "max_tokens": 1}),
    "embed": ("/v1/embeddings", {"input": "Hello"}),
    "score": ("/v1/rerank", {"query": "Hello", "documents": ["Hi"]}),
}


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
    models = [model for model in call("/v1/models")["data"] if model["replicas"]]
    if not models:
        sys.exit("The routers answer, but no worker has loaded a model.")
    for model in models:
        path, body = REQUESTS[model.get("task", "generate")]  # an older router lists no task
        call(path, {"model": model["id"], **body})
        print(f"{model['id']} answers.")


main()
